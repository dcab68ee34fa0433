"""Where inputs, ROI and output levels lie in the world."""

import contextlib
import math
from collections.abc import Sequence
from fractions import Fraction

from funlib.geometry import Coordinate, Roi

from blockpredict import tables
from blockpredict.config import OutputConfig, RoiConfig
from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError, VolumeError
from blockpredict.geometry.blocks import Triple, ceil_div, triple
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.planes import Planes
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.units import convert, exact
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.plans import Floats, Level

_SLACK = Fraction(1, 1000)  # of a voxel: metadata is often rounded


def _floats(values: Sequence[Fraction | float]) -> Floats:
    z, y, x = values
    return float(z), float(y), float(x)


def output_region(
    roi: RoiConfig | None, source: VolumeInfo, axes: Sequence[AxisGeometry]
) -> tuple[Triple, Triple]:
    """Return the ROI's begin and shape, in output voxels."""
    begin, end = [Fraction(0)] * 3, [Fraction(n) for n in source.shape]
    if roi and source.resampled:
        begin[-source.ndim :], end[-source.ndim :] = _in_resampled_voxels(roi, source, axes)
    elif roi:
        begin[-source.ndim :], end[-source.ndim :] = _in_input_voxels(roi, source, axes)
    first = [math.floor(b * axis.scale) for b, axis in zip(begin, axes, strict=True)]
    last = [math.ceil(e * axis.scale) for e, axis in zip(end, axes, strict=True)]
    return triple(first), triple([b - a for a, b in zip(first, last, strict=True)])


def _in_resampled_voxels(
    roi: RoiConfig, source: VolumeInfo, axes: Sequence[AxisGeometry]
) -> tuple[list[Fraction], list[Fraction]]:
    """Return the begin and end of a resampled input's voxels that cover the ROI.

    The ROI is on whole voxels of the input as it is given, or in world units on the model's.
    """
    if roi.units == "world":
        with contextlib.suppress(ConfigError):
            return _in_input_voxels(roi, source, axes)
    given, ndim = source.as_given, source.ndim
    ends = _in_input_voxels(roi, given, [AxisGeometry()] * 3)
    begin, end = [], []
    for each, b, e, n in zip(
        axis_maps(given, source)[-ndim:], *ends, source.shape[-ndim:], strict=True
    ):
        low, high = each.covering(b, e)
        begin.append(Fraction(min(max(low, 0), n - 1)))
        end.append(Fraction(min(max(high, 1), n)))
    return begin, end


def _in_input_voxels(
    roi: RoiConfig, source: VolumeInfo, axes: Sequence[AxisGeometry]
) -> tuple[list[Fraction], list[Fraction]]:
    """Return the ROI's begin and end in input voxels. Refuse one that is outside or off grid."""
    ndim, world = source.ndim, roi.units == "world"
    given = (
        f"roi (offset {format_list(roi.offset)}, shape {format_list(roi.shape)}, in {roi.units})"
    )
    if len(roi.offset) != ndim or len(roi.shape) != ndim:
        raise ConfigError(f"{given} needs {ndim} numbers in each, as the input is {ndim}D.")
    sizes = [exact(n) if world else Fraction(1) for n in source.voxel_size[-ndim:]]
    origins = [exact(n) if world else Fraction(0) for n in source.offset[-ndim:]]

    def in_config_units(begin: Sequence[Fraction | int], end: Sequence[Fraction | int]) -> str:
        rows = list(zip(begin, end, sizes, origins, strict=True))
        offset = format_list(float(origin + b * size) for b, _, size, origin in rows)
        return f"offset {offset}, shape {format_list(float((e - b) * s) for b, e, s, _ in rows)}"

    begin = [(exact(o) - a) / s for o, a, s in zip(roi.offset, origins, sizes, strict=True)]
    end = [b + exact(n) / s for b, n, s in zip(begin, roi.shape, sizes, strict=True)]
    lengths = source.shape[-ndim:]
    if min(begin) < -_SLACK or any(e > n + _SLACK for e, n in zip(end, lengths, strict=True)):
        raise ConfigError(
            f"{given} reaches outside the input, which has {in_config_units([0] * ndim, lengths)}. "
            "Correct roi, and check roi.units."
        )
    fine = [axis.scale.numerator for axis in axes[-ndim:]] * 2
    snapped = [Fraction(round(p * f), f) for p, f in zip(begin + end, fine, strict=True)]
    off_grid = any(abs(p - s) > _SLACK for p, s in zip(begin + end, snapped, strict=True))
    if off_grid or any(b >= e for b, e in zip(snapped[:ndim], snapped[ndim:], strict=True)):
        grown = in_config_units(
            [math.floor(b + _SLACK) for b in begin], [math.ceil(e) for e in end]
        )
        raise ConfigError(f"{given} cuts through voxels. The whole voxels around it are {grown}.")
    return snapped[:ndim], snapped[ndim:]


def output_placement(
    source: VolumeInfo, axes: Sequence[AxisGeometry], begin: Triple
) -> tuple[Floats, Floats]:
    """Return the output's voxel size and offset, in the input's units."""
    sizes = [exact(n) / axis.scale for n, axis in zip(source.voxel_size, axes, strict=True)]
    corner = [exact(o) + b * n for o, b, n in zip(source.offset, begin, sizes, strict=True)]
    return _floats(sizes), _floats(corner)


def levels_of(
    shape: Triple, voxel_size: Floats, outputs: Sequence[OutputConfig]
) -> tuple[Level, ...]:
    """Plan the levels that a job's outputs share."""
    is_flat = any(o.levels > 1 and tables.FORMATS[o.format].has_flat_levels for o in outputs)
    return pyramid(shape, voxel_size, max(output.levels for output in outputs), is_flat)


def pyramid(
    shape: Triple, voxel_size: Floats, count: int, is_flat: bool = False
) -> tuple[Level, ...]:
    """Plan `count` levels. Only the finer axes are halved until the voxel is nearly a cube.

    If it `is_flat`, y and x are halved each time, and z never.
    """
    levels = [Level(shape=shape, voxel_size=voxel_size, factors=(1, 1, 1))]
    while len(levels) < count:
        last = levels[-1]
        sizes = {i: last.voxel_size[i] for i in range(is_flat, 3) if last.shape[i] > 1}
        if not sizes:
            raise ConfigError(
                f"output.levels is {count}, but level s{len(levels) - 1} can't be halved "
                f"again. Give at most {len(levels)}."
            )
        finer = [i for i, size in sizes.items() if size * math.sqrt(2) <= max(sizes.values())]
        factors = triple(
            [2 if i in (sizes if is_flat else finer or sizes) else 1 for i in range(3)]
        )
        levels.append(
            Level(
                shape=triple(list(map(ceil_div, last.shape, factors))),
                voxel_size=_floats([n * f for n, f in zip(last.voxel_size, factors, strict=True)]),
                factors=factors,
            )
        )
    return tuple(levels)


def align_input(
    other: VolumeInfo, first: VolumeInfo, key: str, needed: tuple[Sequence[int], Sequence[int]]
) -> Triple:
    """Return where voxel 0 of the first input is in `other`, which must cover `needed`."""
    ndim = first.ndim

    def in_first_units(values: Floats) -> list[float]:
        if other.units and first.units:
            return [convert(value, other.units, first.units) for value in values[-ndim:]]
        return list(values[-ndim:])

    sizes, offsets = in_first_units(other.voxel_size), in_first_units(other.offset)
    rows = list(zip(first.voxel_size[-ndim:], first.offset[-ndim:], sizes, offsets, strict=True))
    origin = [(corner - offset) / size for _, corner, size, offset in rows]
    # The grids may not drift apart by more than the slack over the whole volume.
    same_size = all(abs(a - b) * max(first.shape) <= 10 * _SLACK * a for a, _, b, _ in rows)
    if other.ndim != ndim or not same_size or any(abs(o - round(o)) > _SLACK for o in origin):
        raise VolumeError(
            f"The grid of {key} ({_grid(other)}) does not line up with that of input.0 "
            f"({_grid(first)}). Inputs need one voxel size, and offsets that are whole voxels "
            f"apart. Set model.voxel_size, or correct {key}.voxel_size, .offset or .units."
        )
    whole = triple([0, *map(round, origin)][-3:])
    covered = [
        (max(0, -o), min(n - o, m)) for o, n, m in zip(whole, other.shape, first.shape, strict=True)
    ]
    if any(b < low or e > high for b, e, (low, high) in zip(*needed, covered, strict=True)):
        advice = f"Correct {key}.offset: the two do not overlap."
        if all(low < high for low, high in covered):
            offset, shape = zip(*((low, high - low) for low, high in covered[-ndim:]), strict=True)
            advice = f"It covers roi: {_as_roi_setting(offset, shape, first)}."
        raise VolumeError(f"{key} ({_grid(other)}) does not cover the region to predict. {advice}")
    return whole


def _as_roi_setting(offset: Sequence[int], shape: Sequence[int], first: VolumeInfo) -> str:
    if not first.resampled:
        return f"{{offset: {list(offset)}, shape: {list(shape)}, units: voxels}}"
    sizes, corners = first.voxel_size[-first.ndim :], first.offset[-first.ndim :]
    begin = [float(exact(c) + n * exact(s)) for c, n, s in zip(corners, offset, sizes, strict=True)]
    extent = [float(n * exact(size)) for n, size in zip(shape, sizes, strict=True)]
    return f"{{offset: {begin}, shape: {extent}, units: world}}"


def under_output(
    begin: Triple, shape: Triple, axes: Sequence[AxisGeometry], first: VolumeInfo
) -> tuple[list[int], list[int]]:
    """Return the begin and end of the first input's voxels that lie under the output."""
    rows = list(zip(begin, shape, axes, first.shape, strict=True))
    return (
        [math.floor(b / axis.scale) for b, _, axis, _ in rows],
        [min(n, math.ceil((b + s) / axis.scale)) for b, s, axis, n in rows],
    )


def with_context(
    needed: tuple[Sequence[int], Sequence[int]],
    axes: Sequence[AxisGeometry],
    first: VolumeInfo,
    planes: Planes,
) -> Roi:
    """Return the voxels of the first input on which the output depends."""
    windows = [
        (b - axis.context[0], e + axis.context[1])
        if axis.is_fixed and not planes.averages
        else planes.window(i, math.floor(b * axis.scale), math.ceil(e * axis.scale))
        for i, (b, e, axis) in enumerate(zip(*needed, axes, strict=True))
    ]
    begin, end = (Coordinate(side) for side in zip(*windows, strict=True))
    return Roi(begin, end - begin).intersect(Roi((0, 0, 0), first.shape))


def shortfall(other: VolumeInfo, key: str, origin: Triple, seen: Roi) -> str | None:
    """Explain that the output is inexact if an input ends inside `seen`. Otherwise return None."""
    if Roi(-Coordinate(origin), other.shape).contains(seen):
        return None
    offset, shape = (list(values[-other.ndim :]) for values in (seen.begin, seen.shape))
    return (
        f"{key} ends inside the model's context, and is padded where input.0 goes on (it should "
        f"cover offset {offset}, shape {shape}, in voxels of input.0)"
    )


def _grid(info: VolumeInfo) -> str:
    size, offset = (format_list(v[-info.ndim :]) for v in (info.voxel_size, info.offset))
    return f"voxel size {size}, offset {offset}, in {info.units or 'unknown units'}"
