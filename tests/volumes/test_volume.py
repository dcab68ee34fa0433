import numpy as np
import pytest
import zarr
from funlib.geometry import Roi
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.volumes.files import noise, opened, wrapped, write_zarr


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@settings(max_examples=150, deadline=None)
@given(
    triples(1, 5), triples(-12, 8), triples(1, 14), st.sampled_from(["zeros", "reflect", "edge"])
)
def test_padding_equals_numpy(shape, begin, size, pad):
    data, roi = noise((2, *shape)), Roi(begin, size)
    whole = np.pad(data, [(0, 0)] + [(24, 24)] * 3, "constant" if pad == "zeros" else pad)
    voxels = wrapped(data, axes=list("czyx")).read_padded(roi, pad)
    assert np.array_equal(voxels, whole[:, *roi.shift(24).to_slices()])


def test_reading_outside_raises():
    with pytest.raises(ValueError, match="not inside input"):
        wrapped(noise((5, 5, 5))).read(Roi((0, 0, 3), (1, 1, 3)))


@pytest.mark.parametrize("dtype", ["uint16", "float16", "bool"])
def test_the_digest_of_a_small_volume_notices_any_voxel(tmp_path, dtype):
    path = write_zarr(tmp_path, noise((5, 40, 40), dtype))
    before = opened(path).sample_digest()
    assert None not in before and opened(path).sample_digest() == before
    zarr.open_array(path)[4, 39, 17] = 0
    assert opened(path).sample_digest() != before


def test_the_digest_of_a_petavoxel_reads_a_sample(tmp_path):
    array = zarr.create_array(tmp_path, shape=(10**5,) * 3, chunks=(32,) * 3, dtype="uint8")
    before = opened(tmp_path).sample_digest()
    array[50_000, 50_000, 50_000] = 1
    assert len(before) == 64 and opened(tmp_path).sample_digest() != before
