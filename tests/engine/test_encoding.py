"""Encoding in strips, against plain numpy."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blockpredict.engine import encoding
from blockpredict.engine.encoding import NotFiniteError, encode

SHAPE = (3, 5, 7, 11)


def encoded(values, dtype, ends, inside=None):
    target = torch.full(values.shape, 77, dtype=getattr(torch, dtype))
    clipped = encode(values, inside, SimpleNamespace(dtype=dtype, range=ends, argmax=False), target)
    return target.numpy(), clipped


@pytest.mark.parametrize("strip_values", [1, 100, 500, 10**6])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("dtype", "ends"), [("uint8", (0, 1)), ("uint16", (1, -1))])
def test_levels_are_rounded_clipped_and_masked(
    monkeypatch, strip_values, channels_last, dtype, ends
):
    monkeypatch.setattr(encoding, "_STRIP_VALUES", strip_values)
    random, top = np.random.default_rng(0), np.iinfo(dtype).max
    values, inside = random.random(SHAPE, np.float32), random.random(SHAPE[1:]) < 0.8
    values[1, 2] = 4 * values[1, 2] - 2
    levels = np.rint((values - ends[0]) * np.float32(top / (ends[1] - ends[0]))) * inside
    values[:, ~inside] = np.nan
    wider = torch.zeros(3, 6, 8, 12)
    wider = wider.movedim(0, -1).contiguous().movedim(-1, 0) if channels_last else wider
    cropped = wider[:, 1:, 1:, 1:].copy_(torch.from_numpy(values))
    stored, clipped = encoded(cropped, dtype, ends, torch.from_numpy(inside))
    np.testing.assert_array_equal(stored, levels.clip(0, top))
    assert clipped == np.count_nonzero((levels < 0) | (levels > top)) > 0


def test_halves_round_to_even_and_a_huge_value_only_clips():
    values = torch.tensor([-0.0, 0.5, 1.5, 2.5, 254.5, 255]).view(1, 1, 1, -1)
    assert encoded(values, "uint8", (0, 255))[0].ravel().tolist() == [0, 0, 2, 2, 254, 255]
    stored, clipped = encoded(torch.tensor([3e38, -3e38]).view(1, 1, 1, -1), "uint8", (0, 1))
    assert (stored.ravel().tolist(), clipped) == ([255, 0], 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("dtype", "ends"), [("uint8", (0, 1)), ("float32", None)])
def test_a_bad_value_in_the_last_strip_is_found(monkeypatch, bad, dtype, ends):
    monkeypatch.setattr(encoding, "_STRIP_VALUES", 100)
    values = torch.zeros(SHAPE)
    values[-1, -1, -1, -1] = bad
    with pytest.raises(NotFiniteError):
        encoded(values, dtype, ends)
