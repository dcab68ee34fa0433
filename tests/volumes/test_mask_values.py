"""Which values of a mask are inside it, and MRC's bytes."""

import json

import numpy as np
import pytest

from blockpredict.errors import ResumeError, VolumeError
from blockpredict.volumes.mask_values import MaskValues
from tests.jobs import noise, write_volume
from tests.migrations.old_runs import as_begun_earlier
from tests.volumes.files import refusal_of, voxels_of
from tests.volumes.single_files import write_mrc
from tests.volumes.test_alignment import INSIDE, RAW, assert_masks, copy  # noqa: F401 (a fixture)

SOFT = np.where(INSIDE, 0.9, 0.1).astype("float32")


@pytest.fixture
def masked(copy):  # noqa: F811
    return copy


def patch_file(path, start, content):
    with path.open("r+b") as stream:
        stream.seek(start)
        stream.write(content)
    return path


def imod_bytes(folder, values):
    return patch_file(write_mrc(folder, values.astype("int8")), 152, b"IMOD\1\0\0\0")


@pytest.mark.parametrize(
    ("values", "threshold"),
    [
        (SOFT, 0.5),
        (SOFT * (RAW > 9) + INSIDE, 0.5),
        (INSIDE + 1, 1),
        (INSIDE.astype("int8") * 2 - 1, 0),
        (INSIDE * 200 + noise(RAW.shape) % 30, 127),
    ],
)
def test_a_mask_that_would_mask_nothing_needs_a_threshold(masked, values, threshold):
    mask = write_volume(masked.folder / "mask.zarr", values)
    with pytest.raises(VolumeError, match=r"Set mask\.threshold"):
        assert_masks(masked, mask)
    assert_masks(masked, mask, threshold=threshold)


@pytest.mark.parametrize(
    "values",
    [INSIDE * np.float32(1.0000001), np.where(INSIDE, 2, np.nan), INSIDE * RAW // 255 + INSIDE * 7],
)
def test_a_clear_mask_needs_none(masked, values):
    assert_masks(masked, write_volume(masked.folder / "mask.zarr", values))


def test_a_fraction_is_no_threshold_for_bytes_with_no_range(masked):
    mask = write_volume(masked.folder / "mask.zarr", INSIDE * 200 + noise(RAW.shape) % 30)
    with pytest.raises(VolumeError, match="such as 127"):
        assert_masks(masked, mask, threshold=0.5)


@pytest.mark.parametrize("name", ["soft.zarr/a", "soft.ome.tif"])
def test_the_threshold_is_in_the_range_of_a_prediction(masked, name):
    settings = dict(masked.settings)
    masked.settings["input"] = write_volume(masked.folder / "in.zarr", SOFT)
    masked.settings["output"] = {"path": name, "dtype": "uint8", "range": [-1, 1]}
    masked.run()
    masked.settings = settings
    with pytest.raises(VolumeError, match=r"Set mask\.threshold"):
        assert_masks(masked, masked.folder / name)
    assert_masks(masked, masked.folder / name, threshold=0.5)


def test_adding_the_threshold_that_a_run_had_is_no_change(masked, monkeypatch):
    masked.settings["mask"] = {"path": write_volume(masked.folder / "mask.zarr", SOFT)}
    with monkeypatch.context() as patch:
        patch.setattr(MaskValues, "check", lambda _: None)
        patch.setattr(MaskValues, "inside", lambda _, values: values != 0)
        masked.run()
    as_begun_earlier(masked.run_folder)
    masked.settings["mask"]["threshold"] = 0.5
    with pytest.raises(ResumeError, match="the mask has changed"):
        masked.run()
    masked.settings["mask"]["threshold"] = 0
    assert masked.run().computed == 0


@pytest.mark.parametrize("lower", [128, 0])
def test_imod_bytes_as_a_mask_and_as_a_truth(masked, lower):
    labels = imod_bytes(masked.folder, INSIDE.astype(int) - lower)
    assert_masks(masked, labels)
    del masked.settings["mask"]
    masked.settings["input"] = write_volume(masked.folder / "in.zarr", SOFT)
    masked.run(overwrite=True)
    reply = masked.cli("score", "--truth", labels, "--json")
    assert '"dice": 1.0' in json.dumps(json.loads(reply.out))


def test_a_truth_with_no_background_is_refused(masked):
    masked.settings["input"] = write_volume(masked.folder / "in.zarr", SOFT)
    masked.run()
    truth = write_volume(masked.folder / "truth.zarr", INSIDE + 1)
    assert "no 0" in masked.cli("score", "--truth", truth).err


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", "int8"])
def test_mrc_with_no_map_id_or_machine_stamp(tmp_path, dtype):
    path = patch_file(write_mrc(tmp_path, RAW.astype(dtype), (3, 2, 1)), 208, bytes(8))
    assert np.array_equal(voxels_of(path)[0], RAW.astype(dtype))


def test_mrc_bytes_of_unknown_sign_are_read_only_where_it_makes_no_difference(tmp_path):
    header = {"nversion": 0, "dmin": 0, "dmax": 0}
    path = write_mrc(tmp_path, (RAW // 2).view("int8"), **header)
    assert np.array_equal(voxels_of(path)[0], RAW // 2)
    assert "whether they are signed" in refusal_of(write_mrc(tmp_path, RAW.view("int8"), **header))
