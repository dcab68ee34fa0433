"""What a run has lost is made again alone, or refused. The rest stays."""

import shutil

import numpy as np
import pytest

from blockpredict.errors import OutputError, ResumeError
from blockpredict.outputs.lifecycle import set_complete
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.stored_plan import read_plan
from tests.jobs import write_volume
from tests.outputs.shades import assert_close, shades, unfinish, use


def write_times(array):
    return {chunk: chunk.stat().st_mtime_ns for chunk in array.glob("0/*/*/*")}


@pytest.fixture
def two_outputs(job):
    use(job)
    job.settings["output"] = [{"path": "a.zarr", "channels": 0}, {"path": "b.zarr", "channels": 1}]
    job.run()
    return job


def test_a_deleted_output_is_made_again_alone(two_outputs):
    job, before = two_outputs, write_times(two_outputs.folder / "a.zarr")
    shutil.rmtree(job.folder / "b.zarr")
    assert not job.status()["complete"]
    assert_close(np.concatenate([output.array[:] for output in job.run()]), shades(job.raw)[:2])
    assert write_times(job.folder / "a.zarr") == before


def test_chunks_that_were_moved_and_linked_back_are_not_lost(job):
    use(job)
    job.run()
    for folder in (job.output / "0").iterdir():
        folder.symlink_to(folder.rename(job.folder / f"moved-{folder.name}"))
    assert job.status()["complete"]


def test_a_stray_file_among_the_chunks_hides_no_loss(job):
    use(job)
    job.run()
    (job.output / "0/0/1/2").rename(job.output / "0/0/1/2.1")
    assert job.run().computed == 1


def test_a_mistyped_output_is_refused(two_outputs):
    two_outputs.settings["output"][1]["path"] = "bb.zarr"
    with pytest.raises(ResumeError, match=r"is at .*/b\.zarr, not at"):
        two_outputs.run()


@pytest.mark.parametrize("level", [1, 2])
def test_a_deleted_level_is_made_again_with_those_below_it(job, level):
    use(job, layout="ome", levels=3)
    job.run()
    before, values = write_times(job.output / "s0"), job.stored(job.output / f"s{level}")
    blocks = sum(each["total"] for each in job.status()["levels"][level:])
    shutil.rmtree(job.output / f"s{level}")
    assert job.status()["done"] == 12 and not job.status()["complete"]
    assert job.run().computed == blocks
    assert write_times(job.output / "s0") == before
    np.testing.assert_array_equal(job.stored(job.output / f"s{level}"), values)


def test_other_data_in_the_place_of_a_level_is_refused(job):
    use(job, layout="ome", levels=2)
    job.run()
    write_volume(job.output / "s1", job.raw)
    with pytest.raises(OutputError, match="unknown origin"):
        job.run()


@pytest.mark.parametrize("left", [[], [5, 11]], ids=["finished", "unfinished"])
@pytest.mark.parametrize("pattern", ["masked.npy", "s0.done"])
def test_lost_bookkeeping_costs_no_block(job, pattern, left):
    use(job)
    mask = np.ones_like(job.raw)
    mask[:, :, :16] = 0
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask, **placed)
    job.run()
    if left:
        unfinish(job, left)
        for chunk in ("0/0/1/2", "0/1/1/2"):
            (job.output / chunk).unlink()
    next(job.run_folder.rglob(pattern)).unlink()
    assert job.run().computed == len(left)
    assert_close(job.stored(), shades(job.raw) * mask)


def test_overwrite_keeps_a_run_that_was_killed_after_its_last_block(job):
    use(job)
    job.run()
    set_complete(read_plan(RunFolder(job.run_folder)).outputs[0], False)
    assert job.run(overwrite=True).computed == 0
