"""`input.replace_sections` gives what a repaired copy of the input would."""

import numpy as np
import pytest
import zarr
from funlib.geometry import Roi
from scipy import ndimage

from blockpredict.config import InputConfig
from blockpredict.errors import VolumeError
from blockpredict.volumes.opening import open_volume
from tests.jobs import noise, write_volume
from tests.tasks.segment.segmenting import as_segment_job, blobs, run

REPLACED = {0: 1, 5: 10, 7: 8, 8: 7}
ORDER = [REPLACED.get(z, z) for z in range(12)]


@pytest.fixture
def objects(job):
    job.settings["blocks"]["shape"] = [2, 8, 8]
    job.settings["input"] = {"path": str(job.input), "replace_sections": {5: 10}}
    return as_segment_job(job, blobs((12, 8, 8)), method="components", threshold=0.6)


def assert_repaired(job):
    replaced = job.settings["input"]["replace_sections"]
    values = zarr.open_array(job.input)[...][[replaced.get(z, z) for z in range(12)]]
    assert np.array_equal(job.stored(), ndimage.label(values > 153)[0])


def test_any_box_of_any_time_and_channel(tmp_path):
    values = noise((2, 2, 12, 5, 6))
    paths = [write_volume(tmp_path / f"{c}.zarr", values[:, c], axes=list("tzyx")) for c in (0, 1)]
    setting = InputConfig(path=paths, time=0, channels=[1, 0], replace_sections=REPLACED)
    with open_volume(setting, "input") as volume:
        for begin, end in [(0, 12), (5, 6), (6, 9), (9, 12)]:
            found = (
                volume.at_time(1).with_channels([0]).read(Roi((begin, 1, 2), (end - begin, 3, 4)))
            )
            assert np.array_equal(found[0], values[1, 1, ORDER][begin:end, 1:4, 2:])


def test_a_section_that_does_not_exist_is_refused(tmp_path):
    path = write_volume(tmp_path / "a.zarr", noise((12, 5, 6)))
    with pytest.raises(VolumeError, match="names section 12, but input has 12"):
        open_volume(InputConfig(path=path, replace_sections={11: 12}), "input")


def test_an_edit_counts_where_its_section_is_read(objects):
    run(objects)
    assert_repaired(objects)
    zarr.open_array(objects.input)[5] = 0
    assert "already complete" in run(objects).text
    zarr.open_array(objects.input)[10] = 255
    assert "changed under 2 block(s), first in block 2" in objects.cli("run", "--serial").text
    objects.settings["input"]["assume_unchanged"] = True
    assert "2 block(s) see an edit" in run(objects, "--redo", "10:11,:,:").text
    assert_repaired(objects)


@pytest.mark.parametrize("trusted", [False, True])
def test_another_replacement_is_an_edit_of_its_blocks(objects, trusted):
    objects.settings["input"]["assume_unchanged"] = trusted
    run(objects)
    objects.settings["input"]["replace_sections"] = {0: 1}
    assert "changed under 2 block(s)" in objects.cli("run", "--serial").text
    assert "2 block(s) see an edit" in run(objects, "--redo", "changed").text
    assert_repaired(objects)
    assert objects.cli("verify").code == 0
    recorded = zarr.open_array(objects.output).attrs["blockpredict"]["config"]
    assert recorded["input"][0]["replace_sections"] == {"0": 1}


def test_a_prediction_and_its_statistics_never_see_the_ruined_section(job):
    repaired = job.raw.copy()
    repaired[3] = repaired[2]
    job.set_raw(repaired)
    job.settings["input"] = {"path": str(job.input), "normalize": "zscore"}
    run(job)
    expected, repaired[3] = job.stored(), 255
    job.set_raw(repaired)
    job.settings["input"]["replace_sections"] = {3: 2}
    run(job, "--overwrite")
    assert np.array_equal(job.stored(), expected)


def test_a_later_step_counts_the_sections_of_the_whole_output(objects):
    first = {key: objects.settings.pop(key) for key in ("segment", "output")}
    reads = {"path": first["output"]["path"], "replace_sections": {6: 0}}
    second = {"segment": {"method": "labels"}, "input": reads, "output": "copy.zarr"}
    roi = {"offset": [4, 0, 0], "shape": [4, 8, 8], "units": "voxels"}
    objects.settings |= {"steps": {"first": first, "second": second}, "roi": roi}
    run(objects)
    assert_repaired(objects)
    assert np.array_equal(
        objects.stored(objects.folder / "copy.zarr"), objects.stored()[[4, 5, 0, 7]]
    )
