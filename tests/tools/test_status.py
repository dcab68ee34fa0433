import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import zarr

import blockpredict
from blockpredict.cli import invoke
from blockpredict.cli.status import _map
from blockpredict.tools.status import STATES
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
    assert "10 of 12 done, 1 failed, 1 masked" in text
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


def test_lost_blocks_and_those_made_from_them_are_not_done(job):
    job.settings["model"] = model("linear")
    job.settings["output"] |= {"layout": "ome", "levels": 2}
    job.run()
    (job.output / "s0/0/0/0/0").unlink()
    found = job.status()
    assert [level["total"] - level["done"] for level in found["levels"]] == [1, 1]
    assert not (found["complete"] or found["stale"])
    assert "has lost 1 block(s)" in found["changes"][0]
    assert job.run().computed == 2


def edit_input(job):
    zarr.open_array(job.input, mode="r+")[0, 0, 0] ^= 1


@pytest.mark.parametrize("is_many", [False, True])
@pytest.mark.parametrize(
    ("change", "cause", "remedy"),
    [
        (edit_input, "have changed under 1 block(s)", "--redo changed"),
        (lambda job: job.settings["model"].update(activation="tanh"), "tanh", "--overwrite"),
    ],
)
def test_every_command_says_what_has_changed(job, is_many, change, cause, remedy):
    job.settings["model"] = model("linear")
    if is_many:
        job.settings |= {"for_each": {"n": [1, 2]}, "output": f"{job.output}{{n}}"}
    job.run()

    def first():
        found = json.loads(job.cli("status", "--json").out)
        return found["jobs"][0] if is_many else found

    assert [first()[key] for key in ("complete", "stale", "changes")] == [True, False, []]
    change(job)
    assert [first()[key] for key in ("complete", "stale", "unchecked")] == [False, True, []]
    for command in (["status"], ["plan"], ["run"], ["verify"], ["score", "--truth", job.input]):
        reply = job.cli(*command)
        assert bool(reply.code) == (command != ["status"])
        assert cause in reply.text and remedy in reply.text, reply.text


def test_an_output_in_place_of_a_config_is_searched_too(job, capsys):
    job.settings["model"] = model("linear")
    job.run()
    edit_input(job)
    assert invoke(["status", str(job.output), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["stale"]


def test_an_input_that_is_gone_is_left_unchecked(job):
    job.settings["model"] = model("linear")
    job.run()
    shutil.rmtree(job.input)
    found = job.status()
    assert found["complete"]
    assert str(job.input) in found["unchecked"][0]


def test_torch_is_not_imported_while_nothing_has_changed(job):
    job.settings["model"] = model("linear")
    job.run()
    line = [sys.executable, "-X", "importtime", "-m", "blockpredict", "status", job.config]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "complete" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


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
    *rows, _legend = _map(states).splitlines()
    assert len(rows) == 8
    assert [row.count("X") for row in rows] == [0] * 4 + [1] + [0] * 3
    assert rows[4].split("|")[3].startswith("X")
