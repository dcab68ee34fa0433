"""An nnU-Net's normalisation, from the census of its input."""

from collections.abc import Sequence

import numpy as np
from funlib.geometry import Roi

from blockpredict.config.quantities import format_list
from blockpredict.errors import VolumeError
from blockpredict.geometry.trained_input import RGB_RULE, ChannelRule
from blockpredict.geometry.volume_info import Normalization
from blockpredict.volumes.census import Census, Moments

Pair = tuple[float, float]  # the value that becomes 0, and the width that becomes 1

_LEAST_WIDTH = 1e-8


class BoxStatistics:
    """The values in the box of non-zero voxels. That of an empty volume is all of it."""

    def __init__(self, census: Census, rules: Sequence[ChannelRule], key: str) -> None:
        nonzero, request = census.nonzero, census.request
        axis = request.section_axis
        self.box = Roi((0, 0, 0), request.grid.shape) if nonzero.box is None else nonzero.box
        self._rules, self._key = rules, key
        sections = self.box.to_slices()[axis]
        zeros = self.box.size // self.box.shape[axis] - nonzero.voxels[sections]
        is_masked = np.array([rule.is_masked for rule in rules] or [False])[:, None]
        counted = np.where(is_masked, census.enclosed[sections], zeros)
        zero = np.clip([0.0], *request.clip)
        self._moments = nonzero.moments + Moments(counted.sum(1), zero, np.zeros(1))
        low, high = nonzero.lowest[:, sections], nonzero.highest[:, sections]
        # A zero that is not counted becomes what the mean does.
        for has, value in ((counted > 0, zero), (zeros > counted, self._moments.mean[:, None])):
            low = np.where(has, np.minimum(low, value), low)
            high = np.where(has, np.maximum(high, value), high)
        self._lowest, self._highest = low, high

    def extremes(self, by_section: bool) -> np.ndarray:
        """Return (channel, section, 2): the lowest and highest value, after a rule's clipping."""
        low, high = self._lowest, self._highest
        if not by_section:
            low, high = low.min(1, keepdims=True), high.max(1, keepdims=True)
        ends: np.ndarray = np.nan_to_num(np.stack([low, high], -1), posinf=0, neginf=0)
        for own, rule in zip(ends, self._rules, strict=False):
            if rule.clip:
                own.clip(*rule.clip, out=own)
        return ends

    def pairs(self) -> list[Pair]:
        pairs, key, moments = [], self._key, self._moments
        for channel, rule in enumerate(self._rules):
            low, high = float(self._lowest[channel].min()), float(self._highest[channel].max())
            if low > high:
                raise VolumeError(
                    f"Channel {channel} of {key} has no finite value. Check the data."
                )
            if rule == RGB_RULE and (low < 0 or high > 255):
                raise VolumeError(
                    f"The nnU-Net takes RGB values from 0 to 255, but {key} has {low:g} to "
                    f"{high:g}. Set {key}.normalize to {{from: [low, high], to: [0, 1]}}."
                )
            if rule.kind == "fixed":
                zero, width = rule.mean, rule.std
            elif low == high:  # any width gives 0, but a tiny one would magnify rounding
                zero, width = low, 1.0
            elif rule.kind == "minimum to maximum":
                zero, width = low, high - low
            else:
                zero, width = float(moments.mean[channel]), float(moments.std[channel])
            pairs.append((zero, max(width, _LEAST_WIDTH)))
        return pairs


def normalization_of(rules: Sequence[ChannelRule], pairs: Sequence[Pair] = ()) -> Normalization:
    """Return the rules as a linear map. Without `pairs`, only that of a fixed rule is right."""
    texts, used = [], pairs or [(rule.mean, rule.std) for rule in rules]
    for rule, (zero, width) in zip(rules, used, strict=True):
        clipped = f"clipped to {format_list(rule.clip)}, " if rule.clip else ""
        is_known = bool(pairs) or rule.kind == "fixed"
        texts.append(clipped + rule.kind + f" (less {zero:g}, over {width:g})" * is_known)
    return Normalization(
        scale=tuple(1 / width for _, width in used),
        shift=tuple(-zero / width for zero, width in used),
        description=f"as in training: {'; '.join(texts)}",
        is_measured=any(rule.kind != "fixed" for rule in rules),
    )
