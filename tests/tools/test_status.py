import json
import shutil
import threading

import numpy as np
import pytest
import torch

import blockpredict
from blockpredict.tools.status import STATES, shrunk
from tests.jobs import files_in, write_volume
from tests.tools.models import model


def test_a_run_that_has_not_started(job):
    assert job.config
    before = files_in(job.folder)
    reply = job.cli("status")
    assert (reply.code, reply.out[:11]) == (0, "Not started")
    found = json.loads(job.cli("status", "--json").out)
    assert [found[key] for key in ("started", "running", "done", "failed", "masked")] == [0] * 5
    assert files_in(job.folder) == before


def test_the_map_shows_done_failed_and_masked_blocks_and_nothing_changes(job):
    raw, mask = job.raw | 1, np.ones_like(job.raw)
    raw[8, 20, 20] = mask[:6, :16, 32:] = 0
    job.set_raw(raw)
    path = write_volume(job.folder / "m.zarr/m", mask, resolution=[40, 4, 4], offset=[80, 8, 12])
    job.settings |= {"model": model("Logarithm"), "mask": path}
    with pytest.raises(blockpredict.IncompleteError):
        job.run()
    before = files_in(job.folder)
    text = job.cli("status").out
    assert "10 done, 1 failed, 1 masked, of 12" in text
    assert "|## |###|\n          |###|#X#|" in text
    assert "block 10 (z 6:12, y 16:30, x 16:32): the model gave NaN" in text
    assert all(word in text for word in ("stopped", "start-up", "read", "compute", "write", "idle"))
    found = json.loads(job.cli("status", "--json").out)
    assert [found[key] for key in ("total", "done", "failed", "masked")] == [12, 10, 1, 1]
    assert not (found["running"] or found["complete"])
    assert found["failures"][0]["index"] == 10
    assert files_in(job.folder) == before


def test_a_deleted_output_is_not_shown_as_complete(job):
    job.settings |= {"model": model("linear"), "run_dir": str(job.folder / "run")}
    job.run()
    assert "complete" in job.cli("status").out
    shutil.rmtree(job.output)
    assert not job.status()["complete"]


def test_a_live_run(job):
    job.settings["model"] = model("linear") | {"sweep": False}  # a sweep calls no hooks
    seen = []

    def look(*_):
        if threading.current_thread() is threading.main_thread() and job.status()["done"]:
            seen.append((job.status(), job.cli("status").out))

    with torch.nn.modules.module.register_module_forward_hook(look):
        job.run()
    found, text = seen[0]
    assert found["running"]
    assert 0 < found["done"] < 12
    assert text.startswith("Running")
    assert not job.status()["running"]


def test_one_failure_among_a_million_blocks_stays_on_the_map():
    states = np.full((100, 100, 100), STATES.index("done"), np.uint8)
    states[99, 50, 0] = STATES.index("failed")
    cells = shrunk(states, (3, 10, 20))
    assert cells.shape == (3, 10, 20)
    assert np.argwhere(cells == STATES.index("failed")).tolist() == [[2, 5, 0]]
