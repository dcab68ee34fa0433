from fractions import Fraction

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler


@st.composite
def tilings(draw):
    """A tiler, a range of its outputs, and a tile size that it offers for them."""
    scale = Fraction(draw(st.sampled_from(["1", "2", "3", "1/2"])))
    step = draw(st.integers(1, 5)) * scale.denominator
    shrink = Fraction(draw(st.integers(0, 12)), scale.numerator)
    outputs = draw(st.integers(1, 40))
    size = outputs / scale + shrink
    assume(size.denominator == 1)
    axis = AxisGeometry(
        scale=scale,
        shrink=shrink,
        border=(draw(st.integers(0, 7)), draw(st.integers(0, 7))),
        step=step,
        min_size=int(size),
        max_size=int(size) + step * draw(st.sampled_from([0, 20, 500])),
        size_step=step,
    )
    assume(axis.advance(axis.largest_size) > 0)
    length = draw(st.integers(1, 150))
    begin = draw(st.integers(0, axis.output_length(length) - 1))
    end = draw(st.integers(begin + 1, axis.output_length(length)))
    tiler = AxisTiler(axis, length)
    return tiler, length, begin, end, draw(st.sampled_from(sorted(tiler.sizes(begin, end))))


def assert_trustworthy(span, axis, length):
    padded = axis.size_for(axis.output_length(length) + axis.skip)
    start = span.start + axis.pad
    assert start % axis.step == 0
    assert 0 <= start <= padded - span.size
    assert span.size in range(axis.min_size, axis.max_size + 1, axis.size_step)
    assert span.first_output == start * axis.scale - axis.skip
    behind = span.first_output + axis.output_size(span.size) - span.keep_to
    assert span.keep_from - span.first_output >= (axis.border[0] if start else 0)
    assert behind >= (axis.border[1] if start + span.size < padded else 0)
    assert span.keep_from < span.keep_to


@settings(max_examples=300, deadline=None, derandomize=True)
@given(tilings())
def test_tiles_and_check_tiles_lie_on_the_grid_and_keep_nothing_of_their_border(tiling):
    tiler, length, begin, end, size = tiling
    spans = tiler.spans(begin, end, size)
    assert [n for span in spans for n in range(span.keep_from, span.keep_to)] == [
        *range(begin, end)
    ]
    for span in spans:
        check = tiler.check_span(span)
        shared = span._replace(keep_from=check.keep_from, keep_to=check.keep_to)
        for each in (span, check, shared):
            assert_trustworthy(each, tiler.axis, length)


def test_blocks_are_numbered_in_c_order_and_cut_at_the_far_faces():
    grid = BlockGrid((3, 5, 7), (2, 5, 4))
    assert [(grid.roi(n).offset, grid.roi(n).shape) for n in range(len(grid))] == [
        ((0, 0, 0), (2, 5, 4)),
        ((0, 0, 4), (2, 5, 3)),
        ((2, 0, 0), (1, 5, 4)),
        ((2, 0, 4), (1, 5, 3)),
    ]
