"""An input that is turned, cropped, clipped and resampled as an nnU-Net's folder says."""

import copy
import math
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import Self

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.config import Config, InputConfig, NormalizeConfig
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import BlockGrid, Triple, triple
from blockpredict.geometry.conditioning import Conditioning
from blockpredict.geometry.planes import in_order, inverse
from blockpredict.geometry.regridding import AxisMap, Regridding
from blockpredict.geometry.trained_input import TrainedInput
from blockpredict.geometry.volume_info import Normalization, VolumeInfo, maps_to_model
from blockpredict.volumes.census import BoxCensus, Census, Request, blocks_of
from blockpredict.volumes.holes import Outside
from blockpredict.volumes.normalization import is_mapped
from blockpredict.volumes.resampled import ResampledVolume, stretched
from blockpredict.volumes.trained_reading import reader_spacings, reader_turn
from blockpredict.volumes.trained_statistics import BoxStatistics, normalization_of
from blockpredict.volumes.turned import Turn, turned
from blockpredict.volumes.volume import Volume

_UNLIMITED = (-math.inf, math.inf)


class ConditionedVolume(ResampledVolume):
    """An nnU-Net's input. What is not linear in a channel's rule precedes resampling.

    It is the whole input at the net's spacing and in its stored order, which is enough to place
    outputs and blocks. The net is fed `as_planned`, which needs the result of `measure`.
    """

    def __init__(self, given: Volume, config: Config, trained: TrainedInput) -> None:
        setting, self._trained = config.input[0], trained
        self.turn = reader_turn(given.info, setting, trained)
        self._old, self._new = reader_spacings(given, self.turn, setting, config.model, trained)
        super().__init__(given, given, self._whole_info(given.info))
        how = setting.normalize
        self._rules = () if how == "none" or is_mapped(how) else trained.channels
        self._clip = (isinstance(how, NormalizeConfig) and how.clip) or _UNLIMITED
        limits = [rule.clip or _UNLIMITED for rule in self._rules] or [_UNLIMITED]
        self._limits = np.array(limits, self.dtype).T[..., None, None, None].clip(*self._clip)
        if given.dtype.kind in "ui":
            self._limits = self._limits.clip(np.iinfo(given.dtype).min, np.iinfo(given.dtype).max)
        # All that follows is set by `as_planned`.
        self._begin = Coordinate(0, 0, 0)
        self._section_axis: int | None = None
        self._extremes = self._limits
        self._stand_ins: dict[int, float] = {}  # by channel, for the voxels that are outside
        self._outside: Outside | None = None  # if None, every zero is outside

    def own_normalization(self) -> Normalization | None:
        """Return the rules' normalisation, with no statistics yet."""
        return normalization_of(self._rules) if self._rules else None

    @property
    def order(self) -> Triple:
        return triple(self.turn.order)

    @property
    def mirror(self) -> tuple[int, ...]:
        return tuple(old for old, flip in zip(self.order, self.turn.flips, strict=True) if flip)

    def census(self, block_shape: Triple | None = None) -> BoxCensus:
        """Return the pass over the turned input, before it is resampled."""
        seen = turned(self._level, self.turn)
        grid = BlockGrid(seen.info.shape, block_shape) if block_shape else blocks_of(seen)
        section_axis = self._trained.of_input.section_axis(self._old, self._new)
        finds_holes = any(rule.is_masked for rule in self._rules)
        return BoxCensus(seen, Request(grid, section_axis or 0, self._clip, finds_holes))

    def measure(self, census: Census) -> tuple[Conditioning, Normalization | None]:
        """Say what the pass has found. Return no normalisation if the config replaces the rules."""
        of_input = self._trained.of_input
        section_axis = of_input.section_axis(self._old, self._new)
        found = BoxStatistics(census, self._rules, self.key)
        shape, orders = triple(found.box.shape), of_input.orders(self._old, self._new)
        fed_shape, extremes = self._fed_shape(shape), []
        if any(o == 3 and n != m for o, n, m in zip(orders, shape, fed_shape, strict=True)):
            extremes = found.extremes(by_section=section_axis is not None).tolist()
        conditioning = Conditioning(
            mirror=self.mirror,
            order=self.order,
            begin=triple(found.box.begin),
            shape=shape,
            fed_shape=fed_shape,
            orders=orders,
            orders_back=self._trained.of_result.orders(self._new, self._old),
            section_axis=section_axis,
            extremes=tuple(extremes),
            holes=census.holes,
            has_background=not self._trained.has_regions,
        )
        return conditioning, normalization_of(self._rules, found.pairs()) if self._rules else None

    def as_planned(self, info: VolumeInfo, how: Conditioning | None, linear: Normalization) -> Self:
        """Return the volume that the net is fed. `info` describes the box that it sees."""
        other = copy.copy(self)
        other.info = info
        other.roi, other._maps = Roi((0, 0, 0), other.info.shape), maps_to_model(other.info)
        other._stand_ins = {
            channel: -linear.shift[channel] / linear.scale[channel]
            for channel, rule in enumerate(self._rules)
            if rule.is_masked
        }
        if how:  # a finished run of an earlier release has none
            turn = Turn(how.order, tuple(axis in how.mirror for axis in how.order))
            other._level, other._begin = turned(self._level, turn), Coordinate(how.begin)
            other._outside = Outside(other._level, how.holes) if how.holes else None
        if how and how.extremes:
            other._section_axis = how.section_axis
            ends = np.moveaxis(np.array(how.extremes, self.dtype), -1, 0)[..., None, None]
            other._extremes = np.moveaxis(ends, 2, 2 + (how.section_axis or 0))
        return other

    def _needed(self, roi: Roi) -> Roi:
        return self._with_holes(super()._needed(roi) + self._begin)

    def _affected(self, roi: Roi) -> Roi:
        return super()._affected(self._with_holes(roi) - self._begin)

    def _with_holes(self, roi: Roi) -> Roi:
        """Grow a box of the level to the whole boxes in which holes are told from the outside."""
        return roi.snap_to_grid(self._outside.box_shape) if self._outside else roi

    def _resampled(self, roi: Roi, regridding: Regridding) -> np.ndarray:
        """Resample, and cut what a cubic spline overshoots: in each thick section, or overall."""
        axis, source = self._section_axis, regridding.source
        voxels = self._read_level(source)
        if axis is None:
            voxels = regridding.apply(voxels)
            return voxels.clip(*self._extremes, out=voxels)
        within, across = list(self._maps), [AxisMap(Fraction(1), Fraction(0), sys.maxsize)] * 3
        within[axis], across[axis] = across[axis], within[axis]
        begin, shape = list(roi.begin), list(roi.shape)
        begin[axis], shape[axis] = source.begin[axis], source.shape[axis]
        voxels = Regridding(within, Roi(begin, shape)).apply(voxels)
        ends = self._extremes.take(range(source.begin[axis], source.end[axis]), 2 + axis)
        return Regridding(across, roi).apply(voxels.clip(*ends, out=voxels))

    def _read_level(self, roi: Roi) -> np.ndarray:
        roi += self._begin
        raw = super()._read_level(roi)
        voxels: np.ndarray = raw.astype(self.dtype).clip(*self._limits)
        if self._stand_ins:
            is_zero = ~np.asarray(raw.any(0))
            is_outside = self._outside.among(is_zero, roi) if self._outside else is_zero
            for channel, value in self._stand_ins.items():
                voxels[channel, is_outside] = value
        return voxels

    def _fed_shape(self, turned_shape: Triple) -> Triple:
        rows = zip(self._old, self._new, turned_shape, strict=True)
        return triple([max(1, round(a / b * n)) for a, b, n in rows])

    def _whole_info(self, info: VolumeInfo) -> VolumeInfo:
        order, old, new = triple(self.turn.order), self._old, self._new
        back = inverse(order)
        shape = in_order(self._fed_shape(in_order(info.shape, order)), back)
        there = in_order(self._trained.of_input.orders(old, new), back)
        return stretched(
            info, shape, there, in_order(self._trained.of_result.orders(new, old), back)
        )


def as_trained(volumes: Sequence[Volume], config: Config, trained: TrainedInput) -> list[Volume]:
    """Bring the one input to the model's spacing, in the nearest whole number of voxels."""
    try:
        _check_inputs(volumes, config.input[0], trained)
        return [ConditionedVolume(volumes[0], config, trained)]
    except BaseException:
        for volume in volumes:
            volume.close()
        raise


def _check_inputs(volumes: Sequence[Volume], setting: InputConfig, trained: TrainedInput) -> None:
    if len(volumes) > 1:
        raise ConfigError(
            f"An nnU-Net takes one input, but there are {len(volumes)}. Give the files of its "
            "channels as one: `input: {path: [a_0000.nii, a_0001.nii]}`."
        )
    if (count := volumes[0].info.channels) != len(trained.channels):
        raise ConfigError(
            f"The nnU-Net takes {len(trained.channels)} channel(s), but the input has {count}. "
            "Choose them with input.channels, or list a file for each as input.path."
        )
    if setting.resample != "linear":
        raise ConfigError("input.resample is set, but an nnU-Net's plans decide that. Remove it.")
