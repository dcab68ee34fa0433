import math
import tracemalloc
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import zarr
from funlib.geometry import Roi
from hypothesis import given, settings
from hypothesis import strategies as st

from blockpredict.errors import VolumeError
from blockpredict.volumes import mask as mask_module
from blockpredict.volumes.mask import Mask
from tests.volumes.files import opened, wrapped

ONES, ZERO = (1, 1, 1), (0, 0, 0)


def triples(elements):
    return st.tuples(elements, elements, elements)


SIZES = triples(st.sampled_from([Fraction(n) for n in ("1", "2", "2.3", "4.6", "9.2", "0.7")]))
OFFSETS = triples(st.integers(-4, 4).map(lambda n: n * Fraction("1.15")))


def by_definition(values, mask_size, mask_offset, size, offset, roi):
    """Voxel by voxel, in exact fractions."""
    inside = np.zeros(roi.shape, bool)
    for index in np.ndindex(inside.shape):
        centre = [
            offset[a] + (roi.begin[a] + index[a] + Fraction(1, 2)) * size[a] for a in range(3)
        ]
        voxel = tuple(math.floor((centre[a] - mask_offset[a]) / mask_size[a]) for a in range(3))
        if all(0 <= v < n for v, n in zip(voxel, values.shape, strict=True)):
            inside[index] = values[voxel] != 0
    return inside


@settings(max_examples=200, deadline=None)
@given(
    grids=st.tuples(SIZES, OFFSETS, SIZES, OFFSETS),
    roi=st.builds(Roi, triples(st.integers(0, 2)), triples(st.integers(1, 7))),
    block=triples(st.integers(1, 5)),
    piece_bytes=st.sampled_from([30, 500, 1 << 20]),
    density=st.sampled_from([0.03, 0.5, 1]),
)
def test_the_mask_equals_its_definition(grids, roi, block, piece_bytes, density):
    values = (np.random.default_rng(0).random((13, 14, 15)) < density) * np.uint8(7)
    mask_size, mask_offset, size, offset = grids
    in_um = [[float(n / 1000) for n in numbers] for numbers in (mask_size, mask_offset)]
    volume = wrapped(values, voxel_size=in_um[0], offset=in_um[1], units="um")
    with mock.patch.object(mask_module, "_PIECE_BYTES", piece_bytes):
        mask = Mask(volume, list(map(float, size)), list(map(float, offset)), "nm")

    expected = by_definition(values, *grids, roi)
    assert np.array_equal(mask.read(roi), expected)
    occupied = np.zeros([math.ceil(n / b) for n, b in zip(roi.shape, block, strict=True)], bool)
    occupied[tuple((np.argwhere(expected) // block).T)] = True
    assert np.array_equal(mask.occupied_blocks(roi, block), occupied)


def test_a_petavoxel_mask_is_read_only_where_it_is_needed(tmp_path):
    array = zarr.create_array(tmp_path, shape=(10**5,) * 3, chunks=(32,) * 3, dtype="uint8")
    array[70_001, 80_002, 90_003] = 1
    inside = Mask(opened(tmp_path), ONES, ZERO, None).read(Roi((70_000, 80_000, 90_000), (9, 9, 9)))
    assert np.argwhere(inside).tolist() == [[1, 2, 3]]


class OneVoxel:
    """A gigabyte that is 0 but for one voxel."""

    shape, dtype, voxel = (1000, 1000, 1000), "uint8", (999, 250, 600)

    def __getitem__(self, slices):
        values = np.zeros([s.stop - s.start for s in slices], self.dtype)
        if all(s.start <= v < s.stop for s, v in zip(slices, self.voxel, strict=True)):
            values[tuple(v - s.start for s, v in zip(slices, self.voxel, strict=True))] = 1
        return values


def test_a_whole_mask_is_scanned_in_little_memory():
    volume = wrapped(OneVoxel())
    tracemalloc.start()
    occupied = Mask(volume, ONES, ZERO, None).occupied_blocks(volume.roi, (100, 100, 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.argwhere(occupied).tolist() == [[9, 2, 6]] and peak < 100e6


def test_a_2d_mask_holds_for_every_section_and_nan_is_outside():
    volume = wrapped(np.array([[np.nan, -2.0], [0, 2]]), voxel_size=[4, 4])
    inside = Mask(volume, (50, 4, 4), (500, 0, 0), None).read(Roi(ZERO, (3, 2, 2)))
    assert inside.tolist() == [[[False, True]] * 2] * 3


def test_refusals():
    with pytest.raises(VolumeError, match="has 2 channels"):
        Mask(wrapped(np.ones((2, 5, 5)), axes=list("cyx")), ONES, ZERO, None)
    with pytest.raises(VolumeError, match="Give a 2D mask"):
        Mask(wrapped(np.ones((2, 5, 5))), ONES, ZERO, None, ndim=2)
