"""A list of paths is the channels of one input."""

import numpy as np
import pytest

from blockpredict.errors import ConfigError, OutputError, ResumeError, StopRunError
from tests.many_jobs.examples import jobs_of
from tests.volumes.files import info_of, noise, opened, refusal_of, voxels_of, write_tiff
from tests.volumes.single_files import write_imaris, write_mrc, write_nifti, write_npy

DATA = noise((3, 5, 7, 9))


def tiffs(folder, data=DATA):
    return [write_tiff(folder, each, name=f"{n}.tif") for n, each in enumerate(data)]


def test_channels_count_through_the_files_at_each_time(tmp_path):
    data = noise((2, 3, 5, 7, 9))
    paths = [
        write_imaris(tmp_path, data[:, :2], extent=(5, 7, 9)),
        write_nifti(tmp_path, data[:, 2]),
    ]
    assert np.array_equal(voxels_of(paths, time=1), data[1])
    assert np.array_equal(voxels_of(paths, time=0, channels=[1, 2, 0]), data[0, [1, 2, 0]])
    with opened(paths, time=0) as volume:
        assert np.array_equal(volume.at_time(1).read(volume.roi), data[1])
    assert "has 3 channels" in refusal_of(paths, time=0, channels=[3])


def test_files_must_share_a_grid_and_a_dtype(tmp_path):
    first = write_nifti(tmp_path, DATA[0], voxel_size=(2, 1, 1))
    assert "the shape is" in refusal_of([first, write_npy(tmp_path, DATA[1, 1:])])
    assert "the dtype is" in refusal_of([first, write_npy(tmp_path, DATA[1].astype("uint8"))])
    bare = [first, write_npy(tmp_path, DATA[1])]
    assert "Set input.voxel_size" in refusal_of(bare)
    assert info_of(bare, voxel_size=[2, 1, 1]).channels == 2
    assert info_of([first, write_mrc(tmp_path, DATA[1], (2e4, 1e4, 1e4))]).units == "um"
    assert "missing.tif does not exist" in refusal_of([first, tmp_path / "missing.tif"])


def test_a_change_to_the_last_file_stops_reading(tmp_path):
    paths = tiffs(tmp_path)
    with opened(paths) as volume:
        with paths[-1].open("ab") as file:
            file.write(b"0")
        with pytest.raises(StopRunError, match=r"2\.tif was replaced"):
            volume.read(volume.roi)


def test_a_job_reads_the_list_guards_it_and_notices_a_change(job):
    paths = [str(path) for path in tiffs(job.folder)]
    job.settings |= {"model": {"factory": "torch.nn:Identity"}, "blocks": {}}
    job.settings["input"] = {"path": paths, "normalize": "none"}
    job.run()
    assert np.array_equal(job.stored(), DATA)
    assert job.cli("preview", "-o", job.folder / "preview.png").code == 0
    write_tiff(job.folder, DATA[0], name="2.tif")
    with pytest.raises(ResumeError, match="have changed"):
        job.run()
    job.settings["input"]["path"] = [paths[0], str(job.output)]
    with pytest.raises(OutputError, match="overlaps the input"):
        job.run()


def test_a_list_can_not_hold_the_output_of_another_step():
    steps = {
        "first": {"input": "a.tif", "output": "b.zarr/b"},
        "second": {"input": {"path": ["a.tif", "b.zarr/b"]}, "output": "c.zarr/c"},
    }
    with pytest.raises(ConfigError, match="input of its own"):
        jobs_of({"model": {"file": "a.pt2"}, "steps": steps})


def test_a_list_is_resampled_and_denormalized(job):
    data = noise((2, 4, 8, 10)) * np.uint16(4)
    job.settings |= {
        "model": {"factory": "torch.nn:Identity", "voxel_size": [1, 2, 2]},
        "blocks": {},
    }
    job.settings["input"] = {"path": [str(path) for path in tiffs(job.folder, data)]}
    job.settings["input"]["voxel_size"] = [1, 1, 1]
    job.settings["output"] |= {"denormalize": True, "dtype": "uint16"}
    job.run()
    assert np.array_equal(job.stored(), data.reshape(2, 4, 4, 2, 5, 2).mean((3, 5)))
