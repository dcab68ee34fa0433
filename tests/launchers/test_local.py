import pytest

from blockpredict.config import WorkersConfig
from blockpredict.launchers import local
from blockpredict.launchers.base import AllocationSpec


@pytest.mark.parametrize(("count", "expected"), [(None, 3), (2, 2), (9, 4)])
def test_a_process_stands_by_for_each_job_up_to_the_cores(tmp_path, monkeypatch, count, expected):
    monkeypatch.setattr("blockpredict.machine.devices.visible_gpus", lambda: list("012"))
    monkeypatch.setattr("blockpredict.machine.devices.gpu_fault", lambda: None)
    monkeypatch.setattr(local, "usable_cores", lambda: 4)
    started = []
    monkeypatch.setattr(local.LocalLauncher, "_spawn", lambda _: started.append(None))
    local.LocalLauncher(AllocationSpec("run", WorkersConfig(count=count), [], tmp_path))._stand_by(
        None
    )
    assert len(started) == expected
