"""Resampled regions equal a reference that is computed on the whole volume."""

import math
from fractions import Fraction

import numpy as np
import pytest
from funlib.geometry import Roi

from blockpredict.config.loading import load_config
from blockpredict.volumes import resampled
from blockpredict.volumes.opening import wrap_array
from tests.resampling import resample_whole

SIZES = [1, 2, 3, 4, 4.6, 5, 8, 11.5]


def on_model_grid(values, size, wanted, method="linear"):
    setting = {"path": "memory://a", "voxel_size": size, "axes": "czyx", "resample": method}
    model = {"file": "net.pt2", "voxel_size": wanted}
    config = load_config({"model": model, "input": setting, "output": "out.zarr"})
    return resampled.at_model_voxel_size([wrap_array(values, config.input[0], "input")], config)[0]


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("seed", range(30))
def test_any_region_has_the_bits_of_the_whole_volume(seed, method, monkeypatch):
    random = np.random.default_rng(seed)
    dtype = ["uint8", "int16", "float32", "uint32"][seed % 4]
    raw = random.integers(0, 255, (2, *random.integers(1, 12, 3))).astype(dtype)
    size, wanted = random.choice(SIZES, (2, 3)).tolist()
    volume = on_model_grid(raw, size, wanted, method)
    whole = volume.read(volume.roi)
    expected = resample_whole(raw, size, wanted, method)
    assert whole.shape == expected.shape
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-4)
    assert whole.dtype == volume.dtype
    assert method == "linear" or whole.dtype == raw.dtype
    monkeypatch.setattr(resampled, "_MOST_VALUES_AT_ONCE", 400)
    for _ in range(4):
        begin = random.integers(0, whole.shape[1:])
        roi = Roi(begin, random.integers(begin, whole.shape[1:]) + 1 - begin)
        assert np.array_equal(volume.read(roi), whole[:, *roi.to_slices()])

    voxel = random.integers(0, raw.shape[1:])
    raw[:, *voxel] += 1
    changed = (volume.read(volume.roi) != whole).any(0)
    reach = resampled.changed_with_given(volume.info, Roi(voxel, (1, 1, 1)))
    assert all(reach.contains(tuple(place)) for place in np.argwhere(changed).tolist())


@pytest.mark.parametrize(
    ("wanted", "values"),
    [
        (2, [5, 30, 70]),
        (1.5, [10 / 3, 50 / 3, 50, 70]),
        (0.5, [0, 2.5, 7.5, 12.5, 17.5, 25, 35, 47.5, 62.5, 70]),
    ],
)
def test_values_worked_out_by_hand(wanted, values):
    row = np.array([0, 10, 20, 40, 70], np.uint8).reshape(1, 1, 1, 5)
    volume = on_model_grid(row, [1, 1, 1], [1, 1, wanted])
    np.testing.assert_allclose(volume.read(volume.roi).ravel(), values, rtol=1e-6)


def test_a_nan_reaches_only_the_voxel_that_covers_it():
    row = np.array([0, 1, 2, math.nan, 4, 5], np.float32).reshape(1, 1, 1, 6)
    volume = on_model_grid(row, [1, 1, 1], [1, 1, 1.5])
    assert np.isnan(volume.read(volume.roi).ravel()).tolist() == [False, False, True, False]


def test_a_size_that_went_through_float32_adds_no_sliver():
    size = float(np.float32(0.1))
    assert Fraction(size) > Fraction(1, 10)
    volume = on_model_grid(np.zeros((1, 4, 4, 4), np.uint8), [size] * 3, [0.1, 0.2, 0.05])
    assert volume.info.shape == (4, 2, 8)
