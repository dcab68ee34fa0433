"""A block that can't be done fails alone, and the next run does only what is left."""

import itertools

import numpy as np
import pytest
import torch

import blockpredict
from blockpredict.engine import build
from blockpredict.engine.transfer import Transfer
from blockpredict.scheduler.worker_registry import WorkerRegistry
from tests.jobs import noise

BLOCK_1 = "block 1 (z 0:6, y 0:16, x 16:32)"


@pytest.mark.parametrize(
    ("effect", "cause", "options"),
    [
        ("raise", "ValueError: a poisoned voxel", []),
        ("raise", "ValueError: a poisoned voxel", ["--serial"]),
        ("nan", "NaN or infinity", ["--serial"]),
        ("inf", "NaN or infinity", ["--serial"]),
    ],
)
def test_a_bad_block_fails_alone_and_is_all_that_the_next_run_does(
    job, faults, effect, cause, options
):
    faults.set(poison=effect)
    reply = job.cli("run", *options)
    assert reply.code == 1
    assert f"{BLOCK_1}: " in reply.err and cause in reply.err
    status = job.status()
    assert (status["done"], status["failed"], status["complete"]) == (11, 1, False)
    logs = "".join(log.read_text() for log in (job.run_folder / "logs").iterdir())
    assert logs.count(f"{BLOCK_1} failed") == 3
    faults.set(poison="")
    assert job.run().computed == 1
    job.assert_exact()


def test_a_sigmoid_does_not_hide_an_infinity(job, faults):
    faults.set(poison="inf")
    job.settings["model"]["activation"] = "sigmoid"
    job.settings["output"]["dtype"] = "uint8"
    with pytest.raises(blockpredict.IncompleteError, match="NaN or infinity"):
        job.run()


def test_a_value_beyond_float16_fails_its_block(job):
    job.settings["model"] = {"factory": "torch.nn:Identity"}
    job.settings["input"]["normalize"] = {"from": [0, 255], "to": [0, 1e6]}
    job.settings["output"]["dtype"] = "float16"
    with pytest.raises(blockpredict.IncompleteError, match="infinity as float16"):
        job.run()


def test_an_unreadable_chunk_fails_only_the_blocks_that_need_it(job):
    chunk = job.input / "0.0.2"
    sound = chunk.read_bytes()
    chunk.write_bytes(sound[:20])
    with pytest.raises(blockpredict.IncompleteError, match=r"0\.0\.2"):
        job.run()
    assert job.status()["failed"] == 8
    chunk.write_bytes(sound)
    assert job.run().computed == 8
    job.assert_exact()


@pytest.mark.parametrize("serial", [True, False])
def test_a_job_whose_every_block_fails_stops_after_a_few(job, faults, serial):
    raw = noise((12, 160, 320))
    raw[:, ::8, ::8] = 255
    job.set_raw(raw)
    faults.set(poison="raise", delay=0 if serial else 0.01)
    with pytest.raises(blockpredict.IncompleteError, match=r"(?s)Every block fails.*poisoned"):
        job.run(serial=serial)
    logs = "".join(log.read_text() for log in (job.run_folder / "logs").iterdir())
    assert logs.count(") failed:") < 100


def test_a_bad_region_at_the_start_does_not_stop_the_rest(job, faults):
    raw = noise((6, 160, 192))
    raw[:, :48:8, ::8] = 255
    job.set_raw(raw)
    job.settings["blocks"]["retries"] = 0
    faults.set(poison="raise")
    with pytest.raises(blockpredict.IncompleteError, match="36 block"):
        job.run()
    assert job.status()["done"] == 120 - 36


def test_tiles_shrink_after_running_out_of_memory(job, faults):
    faults.set(memory=12_000)
    job.settings["blocks"]["shape"] = [12, 30, 40]
    reply = job.cli("run", "--serial")
    assert reply.code == 0
    assert "Tiles of [20, 42, 52] ran out of memory" in reply.err
    job.assert_exact()


def test_a_device_too_small_for_any_tile_is_named(job, faults, monkeypatch):
    place = build.build_predictor

    def place_then_fill(*arguments):
        predictor = place(*arguments)
        faults.set(memory=10)
        return predictor

    monkeypatch.setattr(build, "build_predictor", place_then_fill)
    with pytest.raises(blockpredict.IncompleteError, match="no room for even the smallest tile"):
        job.run()


def test_tiles_that_disagree_stop_a_run_that_was_planned_as_exact(job, faults):
    faults.set(drift="on")
    with pytest.raises(blockpredict.IncompleteError, match="two overlapping tiles disagree"):
        job.run()
    assert not np.any(job.stored())


@pytest.mark.parametrize("call", ["upload", "download"])
def test_a_device_that_breaks_in_a_transfer_costs_no_block_a_retry(job, monkeypatch, call):
    sound, calls = getattr(Transfer, call), itertools.count()

    def breaking(*arguments):
        if next(calls) > 3:
            raise RuntimeError("CUDA error: GPU has fallen off the bus")
        return sound(*arguments)

    monkeypatch.setattr(Transfer, call, breaking)
    job.settings["blocks"]["retries"] = 0
    with pytest.raises(blockpredict.IncompleteError, match="off the bus"):
        job.run()
    assert job.status()["failed"] == 0


def test_an_upload_that_finds_no_room_costs_no_retry(job, monkeypatch):
    sound, calls = Transfer.upload, itertools.count()

    def crowded(*arguments):
        if next(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return sound(*arguments)

    monkeypatch.setattr(Transfer, "upload", crowded)
    job.settings["blocks"]["retries"] = 0
    job.run()
    job.assert_exact()


def test_a_report_that_cannot_be_written_ends_the_worker_rather_than_hang_it(job, monkeypatch):
    record = WorkerRegistry.record

    def stale(self, name, event):
        if (event["kind"], event.get("index")) == ("taken", 3):
            raise OSError("Stale file handle")
        record(self, name, event)

    monkeypatch.setattr(WorkerRegistry, "record", stale)
    with pytest.raises(blockpredict.IncompleteError, match="Stale file handle"):
        job.run()
