"""No later stage takes a lost or altered chunk for what was written."""

import numpy as np
import pytest
import tifffile
import zarr
from funlib.geometry import Roi

from blockpredict.errors import StopRunError
from blockpredict.stages.checked_reads import CheckedReader
from tests.jobs import noise
from tests.outputs.shades import assert_close, shades, stored_record, use

LATER_STAGES = {
    "TIFF": ({"path": "a.tif"}, "a.tif.blockpredict", "a.tif"),
    "level": ({"path": "a.zarr", "layout": "ome", "levels": 2}, "a.zarr/s0", "a.zarr/s1/0/0/0/0"),
}


def delete(array):
    (array / "0/0/0/0").unlink()


def alter(array):
    zarr.open_array(array)[1, 2, 3, 4] += 0.5


@pytest.mark.parametrize("damage", [delete, alter])
@pytest.mark.parametrize(("output", "blocks", "made"), LATER_STAGES.values(), ids=LATER_STAGES)
def test_damage_after_planning_stops_the_job(job, monkeypatch, damage, output, blocks, made):
    job.set_raw(noise((6, 16, 32)), offset=[0, 0, 0])
    use(job, chunks=[6, 16, 16], zarr_format=2, **output)
    start = CheckedReader.__init__

    def damaged_first(self, *arguments):
        damage(job.folder / blocks)
        start(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(StopRunError, match="deleted or altered"):
        patch.setattr(CheckedReader, "__init__", damaged_first)
        job.run()
    assert not (job.folder / made).exists()
    job.cli("verify", "--all", "--repair")
    job.run()
    assert_close(job.stored(job.folder / blocks), shades(job.raw))
    assert (job.folder / made).exists()


def test_chunks_of_zeros_need_no_file(job):
    raw = noise((6, 16, 48))
    raw[..., 16:] = 0
    job.set_raw(raw)
    use(job, path="a.tif", channels=[0])
    job.run()
    assert_close(tifffile.imread(job.folder / "a.tif"), raw / 255)


def test_only_the_checksums_of_a_blocks_last_generation_count(job):
    job.set_raw(noise((6, 16, 16)))
    use(job)
    job.run()
    record, roi = stored_record(job), Roi((1, 2, 3), (4, 5, 6))

    def read():
        return CheckedReader(record.plan, "s0", 0).read(record.plan.outputs[0], roi)

    record.of["s0"].add([(0, 0, 12345)], 0)  # a second worker, with other rounding
    assert_close(read(), shades(job.raw)[np.s_[:, *roi.to_slices()]])
    record.of["s0"].add([(0, 0, 12345)], 1)
    with pytest.raises(StopRunError, match="z 0:6, y 0:16, x 0:16"):
        read()
