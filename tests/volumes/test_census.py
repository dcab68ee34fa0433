"""A census in blocks finds what numpy and scipy find in the whole volume."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from blockpredict.config import InputConfig
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.volumes.census import Request, count_block, join
from blockpredict.volumes.holes import Outside
from blockpredict.volumes.opening import wrap_array

SHAPES = st.tuples(*[st.integers(2, 9)] * 3)


@settings(max_examples=40, deadline=None)
@given(SHAPES, SHAPES, st.integers(0, 2), st.sampled_from([0.02, 0.6, 0.8]), st.integers(0, 99))
def test_any_blocks_in_any_order_give_the_whole(shape, block, axis, share, seed):
    random = np.random.default_rng(seed)
    raw = random.normal(1e6, 3, (2, *shape)) * (random.random(shape) < share)
    raw[:, 1, 1, 1] = 0, 5
    volume = wrap_array(raw, InputConfig(path="memory://raw", axes=list("czyx")), "input")
    request = Request(BlockGrid(shape, block), axis, (-np.inf, np.inf), finds_holes=True)
    numbers = random.permutation(len(request.grid)).tolist()

    found = join((count_block(volume, request, number) for number in numbers), request, 2)

    nonzero, others = raw.any(0), tuple({0, 1, 2} - {axis})
    filled, tally = ndimage.binary_fill_holes(nonzero), found.nonzero
    assert [tally.box.to_slices()] == ndimage.find_objects(nonzero.astype(int))
    np.testing.assert_allclose(tally.moments.mean, raw[:, nonzero].mean(1))
    np.testing.assert_allclose(tally.moments.std, raw[:, nonzero].std(1))
    np.testing.assert_array_equal(tally.lowest[1], np.where(nonzero, raw[1], np.inf).min(others))
    np.testing.assert_array_equal(tally.highest[1], np.where(nonzero, raw[1], -np.inf).max(others))
    np.testing.assert_array_equal(found.enclosed, (filled & ~nonzero).sum(others))
    outside = Outside(volume, found.holes).among(~nonzero, volume.roi) if found.holes else ~nonzero
    np.testing.assert_array_equal(outside, ~filled)
