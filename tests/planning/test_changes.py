"""Edits anywhere in an input are found, and `--redo changed` does just those blocks again."""

import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import blockpredict
from blockpredict.errors import IncompleteError, RefusedError, ResumeError, StopRunError
from blockpredict.jobs.block_inputs import InputOfBlocks
from blockpredict.jobs.expanding import load_jobs
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.tools.status import read_statuses
from blockpredict.worker.open_stages import OpenStage
from tests import nets
from tests.jobs import noise, write_volume


def edit(job, *place):
    job.raw[place] = 254 - job.raw[place]
    zarr.open_array(job.input)[place] = job.raw[place]


@pytest.fixture
def wide(job):
    """Six blocks in a row."""
    job.set_raw(noise((6, 16, 96)))
    return job


@pytest.fixture
def hashed(monkeypatch):
    """The blocks whose input was hashed."""
    blocks, digest = [], InputOfBlocks.digest

    def noting(self, stage, index, *rest):
        blocks.append(index)
        return digest(self, stage, index, *rest)

    monkeypatch.setattr(InputOfBlocks, "digest", noting)
    return blocks


def after_block(monkeypatch, index, action):
    add = OpenStage.add_to_record

    def acting(self, block, *rest):
        add(self, block, *rest)
        if block == index:
            action()

    monkeypatch.setattr(OpenStage, "add_to_record", acting)


def as_hdf5(job):
    with h5py.File(job.folder / "raw.h5", "w") as file:
        file["raw"] = job.raw
    return f"{job.folder}/raw.h5/raw"


def as_sections(job):
    (job.folder / "sections").mkdir(exist_ok=True)
    for number, section in enumerate(job.raw):
        tifffile.imwrite(job.folder / f"sections/{number}.tif", section, photometric="minisblack")
    return str(job.folder / "sections")


def as_zarr(job):
    return write_volume(job.input, job.raw)


@pytest.mark.parametrize("store", [as_zarr, as_hdf5, as_sections])
@pytest.mark.parametrize(("x", "blocks"), [(0, 1), (21, 2), (40, 1), (95, 1)])
def test_one_edited_voxel_is_found_by_every_command(wide, store, x, blocks):
    wide.settings["input"] = store(wide)
    wide.run()
    store(wide)
    assert wide.status()["complete"] and wide.run().computed == 0
    wide.raw[3, 8, x] ^= 64
    store(wide)

    assert wide.status()["stale"] and not wide.status()["complete"]
    assert wide.cli("plan").code == 2 and wide.cli("verify", "--all", "--sample", 0).code
    with pytest.raises(ResumeError, match=rf"(?s)under {blocks} block.*--redo changed"):
        wide.run()
    assert wide.run(redo="changed").computed == blocks
    wide.assert_exact()
    assert wide.status()["complete"] and wide.run().computed == 0


def test_only_the_blocks_under_touched_files_are_read_again(wide, hashed):
    wide.run()
    wide.run()
    hashed.clear()
    wide.run()
    assert hashed == []
    os.utime(wide.input / "0/0/5" if (wide.input / "0").is_dir() else wide.input / "0.0.5")
    wide.run()
    assert sorted(hashed) == [4, 5]


def test_a_copy_is_no_change(wide, tmp_path):
    wide.settings |= {"input": "raw.zarr/raw", "output": "out.zarr/affs"}
    wide.run()
    copy = shutil.copytree(tmp_path, f"{tmp_path}-copy", copy_function=shutil.copyfile)
    assert blockpredict.run(f"{copy}/job.yaml", serial=True).computed == 0


def test_an_edit_under_no_done_block_is_no_change(wide):
    wide.settings["roi"] = {"offset": [0, 0, 0], "shape": [6, 16, 32], "units": "voxels"}
    wide.run()
    edit(wide, 3, 8, 38)  # in the chunk that holds the last voxel of the context
    assert wide.run().computed == 0
    edit(wide, 3, 8, 37)
    with pytest.raises(ResumeError):
        wide.run()


def test_an_edit_during_the_run_is_found_before_exit_0(wide, monkeypatch):
    with monkeypatch.context() as patch:
        after_block(patch, 0, lambda: edit(wide, 3, 8, 1))
        with pytest.raises(IncompleteError, match="--redo changed"):
            wide.run()
    assert not zarr.open_array(wide.output).attrs["blockpredict"]["complete"]
    assert wide.run(redo="changed").computed == 1
    wide.assert_exact()


def test_assume_unchanged_skips_the_search_until_it_is_asked_for(wide, hashed):
    wide.run()
    wide.settings["input"]["assume_unchanged"] = True
    edit(wide, 3, 8, 40)
    hashed.clear()
    assert wide.run().computed == 0 and hashed == []
    assert wide.run(redo="changed").computed == 1
    wide.assert_exact()


def test_an_input_that_has_no_files_is_read_again(tmp_path):
    raw, net = noise((6, 16, 96)), nets.unet()
    blockpredict.predict(net, raw, tmp_path / "out.zarr", block_shape=(6, 16, 16))
    raw[3, 8, 40] ^= 64
    with pytest.raises(ResumeError, match="under 1 block"):
        blockpredict.predict(net, raw, tmp_path / "out.zarr", block_shape=(6, 16, 16))


def test_every_block_follows_statistics_that_an_edit_has_changed(wide):
    wide.settings["input"]["normalize"] = "zscore"
    wide.settings["roi"] = {"offset": [0, 0, 0], "shape": [6, 16, 32], "units": "voxels"}
    wide.run()
    wide.raw[..., 80:] = 0
    zarr.open_array(wide.input)[:] = wide.raw
    assert wide.status()["stale"]
    with pytest.raises(ResumeError, match="statistics"):
        wide.run()
    assert wide.run(redo="changed").computed == 2
    followed = wide.stored()
    wide.run(overwrite=True)
    np.testing.assert_allclose(followed, wide.stored(), rtol=0, atol=1e-5)


def test_a_cleared_block_does_not_come_back_with_lost_marks(wide, monkeypatch):
    wide.run()
    edit(wide, 3, 8, 40)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OpenStage, "reading", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        wide.run(redo="changed")
    next(wide.run_folder.glob("run-*/s0.done")).unlink()
    assert wide.run().computed == 1
    wide.assert_exact()


def test_a_block_that_saw_two_inputs_matches_neither(tmp_path):
    one, other = BlockRecord(tmp_path, "s0", 2), BlockRecord(tmp_path, "s0", 2)
    one.add([(0, -3, 5), (1, -3, 5)], 0)
    other.add([(0, -3, 7), (1, -3, 5)], 0)
    first, second = one.read().made_from(-3)
    assert first not in (5, 7) and second == 5
    other.add([(0, -3, 7)], 1)
    assert one.read().made_from(-3).tolist() == [7, 5]


def test_status_loads_no_model_while_nothing_has_changed(job):
    job.run()
    code = (
        "import sys; from blockpredict.cli import invoke; "
        "invoke(['status', '--json', sys.argv[1]]); assert 'torch' not in sys.modules"
    )
    reply = subprocess.run([sys.executable, "-c", code, job.config], capture_output=True, text=True)
    assert reply.returncode == 0 and '"complete": true' in reply.stdout, reply.stderr


def test_status_sees_an_edited_model(job):
    source = shutil.copyfile(nets.__file__, job.folder / "net.py")
    job.settings["model"] = {"factory": f"{source}:unet"}
    job.run()
    source.write_text(source.read_text() + "\nEDITED = True\n")
    assert job.status()["stale"]


class TestReadingAnEarlierOutput:
    @pytest.fixture
    def later(self, wide):
        wide.settings["output"]["chunks"] = [6, 8, 8]
        wide.run()
        source = {"path": str(wide.output), "channels": [1]}
        model = {"factory": f"{nets.__file__}:unet"}
        return {"model": model, "input": source, "output": wide.folder / "later.zarr"}

    @pytest.mark.parametrize("role", ["input", "mask"])
    def test_a_lost_chunk_is_refused_until_its_job_has_made_it_again(self, wide, later, role):
        if role == "mask":
            later |= {"input": str(wide.input), "mask": later["input"] | {"threshold": -99}}
        (wide.output / "0/0/1/5").unlink()
        assert not wide.status()["complete"]
        with pytest.raises(RefusedError, match="has lost chunks in 1 block"):
            blockpredict.run(later, serial=True)
        assert wide.run().computed == 1
        wide.assert_exact()
        blockpredict.run(later, serial=True)

    def test_an_altered_chunk_stops_the_job(self, wide, later):
        zarr.open_array(wide.output)[0, 3, 9, 41] += 1  # in a channel that is not even read
        with pytest.raises(StopRunError, match="altered chunk, at z 0:6, y 8:16, x 40:48"):
            blockpredict.run(later, serial=True)


def test_a_long_search_shows_its_progress(wide, monkeypatch):
    wide.run()
    edit(wide, 0, 0, 0)
    monkeypatch.setattr("blockpredict.jobs.edits._REPORT_SECONDS", 0)
    monkeypatch.setattr("blockpredict.storage.listing._FILES_PER_REPORT", 1)
    lines = []
    list(read_statuses(load_jobs(wide.config), lines.append))
    assert lines[0] == "Listing the files of input: 1"
    assert lines[-1] == "Searching input for edits: 100.0%"
