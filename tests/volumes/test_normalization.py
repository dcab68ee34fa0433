import numpy as np
import pytest

from blockpredict.config import InputConfig
from blockpredict.errors import VolumeError
from blockpredict.volumes import value_sample
from blockpredict.volumes.normalization import resolve_normalization
from tests.volumes.files import noise, opened, wrapped, write_zarr


def resolved(volume, setting):
    return resolve_normalization(
        volume, InputConfig(path="a", normalize=setting).normalize, "input"
    )


def normalized(data, setting):
    found = resolved(wrapped(data, axes=list("czyx")), setting)
    return (data.T * found.scale + found.shift).T


@pytest.mark.parametrize(
    ("dtype", "setting", "expected"),
    [
        ("uint8", None, [0, 0.2]),
        ("uint16", None, [0, 51 / 65535]),
        ("float32", None, [0, 51]),
        ("bool", None, [0, 1]),
        ("int16", "none", [0, 51]),
        ("uint8", {"from": [0, 255], "to": [-1, 1]}, [-1, -0.6]),
        ("uint8", {"from": [255, 0], "to": [0, 1]}, [1, 0.8]),
        ("int8", {"mean": 1, "std": 25}, [-0.04, 2]),
    ],
)
def test_fixed_maps(dtype, setting, expected):
    data = np.array([[[[0, 51]]]]).astype(dtype)
    assert normalized(data, setting).ravel() == pytest.approx(expected)


def test_statistics_are_of_each_whole_channel_without_nan():
    data = noise((2, 70, 8, 8), "float32") * np.arange(1, 71)[:, None, None]
    data[1] += 1e6
    data[0, 0, 0, 0] = np.nan
    scores = normalized(data, "zscore").reshape(2, -1)
    assert np.nanmean(scores, 1) == pytest.approx([0, 0], abs=1e-9)
    assert np.nanstd(scores, 1) == pytest.approx([1, 1])
    spread = normalized(data, {"percentiles": [1, 99.8]}).reshape(2, -1)
    assert np.nanpercentile(spread, [1, 99.8], 1).ravel() == pytest.approx([0, 0, 1, 1], abs=1e-9)


class Ramp:
    """A teravoxel whose values rise along z, and are 1000 higher in every other column."""

    shape, dtype, chunks = (10_000,) * 3, "uint16", (8, 8, 8)

    def __getitem__(self, slices):
        z, y, x = np.ogrid[slices]
        return (z + 0 * y + x % 2 * 1000).astype("uint16")


def test_a_large_volume_gives_a_fixed_and_fair_sample(monkeypatch):
    monkeypatch.setattr(value_sample, "_MAX_VALUES", 1 << 17)
    volume = wrapped(Ramp())
    found = resolved(volume, "zscore")
    assert found == resolved(volume, "zscore") and "a fixed sample" in found.description
    assert -found.shift[0] / found.scale[0] == pytest.approx(5500, rel=0.01)
    assert value_sample.ValueSample.of(volume, None).whole[0].values.size <= 1 << 17


@pytest.mark.parametrize(
    ("data", "setting", "message"),
    [
        (noise((5, 5), "int16"), None, "signed integers have no usual range"),
        (np.ones((5, 5)), "zscore", "is constant"),
        (np.full((5, 5), np.nan), "zscore", "no finite value"),
        (np.eye(200), {"percentiles": [1, 99]}, "wider ones"),
    ],
)
def test_refusals(data, setting, message):
    with pytest.raises(VolumeError, match=message):
        resolved(wrapped(data), setting)


def test_statistics_never_skip_a_damaged_chunk(tmp_path):
    path = write_zarr(tmp_path, noise((4, 16, 16)))
    (path / "1.0.0").write_bytes(b"damaged")
    with pytest.raises(VolumeError, match="can't be read for its statistics"):
        resolved(opened(path), "zscore")
