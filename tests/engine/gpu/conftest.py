import pytest
import torch

# Without a device, test_simulated.py runs these in a process that has a simulated one.
collect_ignore = (
    [] if torch.cuda.is_available() else ["test_cuda.py", "test_faults.py", "test_algorithms.py"]
)


@pytest.fixture(autouse=True)
def on_cuda(job):
    job.settings["workers"]["device"] = "cuda"
    job.settings["model"]["precision"] = "float32"


@pytest.fixture(autouse=True)
def no_missed_synchronisation(tmp_path_factory, monkeypatch):
    """The simulator notes them in this file, from every process."""
    log = tmp_path_factory.mktemp("simcuda") / "problems"
    log.touch()
    monkeypatch.setenv("SIM_LOG", str(log))
    yield
    assert not log.read_text(), "\n".join(sorted(set(log.read_text().splitlines())))
