"""Where the outputs lie: on the model's voxels, or with `output.grid: input` on the input's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from funlib.geometry import Roi

from blockpredict.config import Config
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.regridding import AxisMap, source_of
from blockpredict.geometry.volume_info import VolumeInfo, maps_to_given
from blockpredict.plans import Floats
from blockpredict.tasks import region


@dataclass(frozen=True)
class OutputGrid:
    """The voxels that a job stores. `regridding` is that of `Plan`."""

    begin: Triple
    shape: Triple
    voxel_size: Floats
    offset: Floats
    regridding: tuple[AxisMap, ...] | None

    @property
    def computed(self) -> tuple[Triple, Triple]:
        """The begin and shape of the model's voxels from which they are made."""
        if not self.regridding:
            return self.begin, self.shape
        roi = source_of(self.regridding, Roi(self.begin, self.shape))
        return triple(roi.begin), triple(roi.shape)

    @property
    def covered(self) -> tuple[Triple, Triple]:
        """The begin and shape of the model's voxels that they overlap."""
        if not self.regridding:
            return self.begin, self.shape
        begin, shape = [], []
        for each, first, count in zip(self.regridding, self.begin, self.shape, strict=True):
            low, high = ((each.start + n * each.ratio) for n in (first, first + count))
            begin.append(min(max(math.floor(low), 0), each.length - 1))
            shape.append(min(max(math.ceil(high), 1), each.length) - begin[-1])
        return triple(begin), triple(shape)


def output_grid(config: Config, first: VolumeInfo, axes: Sequence[AxisGeometry]) -> OutputGrid:
    """Place the outputs, for a model with these axes that is fed `first`."""
    maps = _regridding(config, first, axes)
    if maps:
        first, axes = first.as_given, [AxisGeometry()] * 3
    begin, shape = region.output_region(config.roi, first, axes)
    return OutputGrid(begin, shape, *region.output_placement(first, axes, begin), maps)


def _regridding(
    config: Config, first: VolumeInfo, axes: Sequence[AxisGeometry]
) -> tuple[AxisMap, ...] | None:
    if len({output.grid for output in config.output}) > 1:
        raise ConfigError(
            "The outputs have different values of `grid`, but a job has one grid. Set the same for "
            "all, or make two jobs."
        )
    is_on_input = not first.resampled and all(axis.scale == 1 for axis in axes)
    if config.output[0].grid == "model" or is_on_input:
        return None
    if config.model.neighborhood or any(output.neighborhood for output in config.output):
        raise ConfigError(
            "output.grid is `input`, but a neighborhood counts the model's voxels, so its "
            "affinities can't be resampled. Remove output.grid."
        )
    return tuple(
        AxisMap(
            fed.ratio * axis.scale,
            fed.start * axis.scale,
            axis.output_length(fed.length),
            fed.order,
        )
        for fed, axis in zip(maps_to_given(first), axes, strict=True)
    )
