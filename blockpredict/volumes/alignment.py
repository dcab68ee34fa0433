"""Laying a mask, a further input or a truth on the first input."""

import numpy as np

from blockpredict.config import VolumeConfig
from blockpredict.config.credentials import without_credentials
from blockpredict.errors import VolumeError
from blockpredict.geometry.grid import Grid
from blockpredict.geometry.units import convert, exact
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.volumes.turned import RAS, TURNED, Turn, turned
from blockpredict.volumes.volume import Volume

_FIRST_INPUT = "the first input"  # in `origins`
_SIZE_ROUNDING = 1e-5  # relative: a size may have been through float32
_AFFINE_ROUNDING = 0.02  # of a voxel
_MOST_DRIFT = 0.25  # in voxels over the whole volume, between directions that count as one
_UNIT_FACTOR = 500  # voxel sizes further apart than this are in different units
# These can store an offset, so a writer that leaves it out means the corner at 0.
_ARRAY_FORMATS = ("zarr", "n5", "hdf5", "precomputed", "funlib")


def aligned(volume: Volume, first: VolumeInfo, setting: VolumeConfig | None) -> Volume:
    """Turn a volume to the first input's direction, and settle its place, or close it and refuse.

    `setting` is None for a volume that has no keys, so that only its metadata can place it.
    """
    try:
        if not (setting and setting.voxel_size and setting.offset):
            fix = (
                f" To take it as it is stored, set both {volume.key}.voxel_size and "
                f"{volume.key}.offset. The input has {first.describe()}."
            )
            volume = oriented(volume, first, fix if setting else "")
        return volume.with_info(_Pair(volume, first, setting).placed())
    except BaseException:
        volume.close()
        raise


def oriented(volume: Volume, first: VolumeInfo, other_fix: str = "") -> Volume:
    """Turn a volume to the direction of `first`, if both have one. Refuse an oblique one."""
    info, key = volume.info, volume.key
    if info.direction is None or first.direction is None:
        return volume
    turn = Turn.towards(info.direction, first.direction)
    reached, wanted = np.array(turn.of_direction(info.direction)), np.array(first.direction)
    is_flat = 2 in (info.ndim, first.ndim)
    tilt = np.abs(reached - wanted).max()
    fault = None
    if tilt > min(_MOST_DRIFT / max(info.shape), 1e-3) or (is_flat and turn.order[0]):
        fault = "is oblique to"
    elif _has_blank_affine(info) and not _has_blank_affine(first) and info.shape == first.shape:
        fault = "has the identity as its affine, unlike"
    if fault:
        raise VolumeError(
            f"{key}: {without_credentials(info.location)} {fault} "
            f"{without_credentials(first.location)}, so flips and transposes can't bring it to "
            "that orientation. Resample it to that grid, or correct its affine." + other_fix
        )
    if is_flat:
        turn = Turn(turn.order, (False, *turn.flips[1:]))
    volume = turned(volume, turn)
    info = volume.info
    corner = np.linalg.solve(wanted.T, reached.T @ info.offset) if tilt else info.offset
    update = {"direction": first.direction, "offset": tuple(map(float, corner))}
    return volume.with_info(_without_rounding(info.model_copy(update=update), first))


def was_moved(info: VolumeInfo) -> bool:
    """Whether `aligned` has turned a volume, or placed it otherwise than its metadata does."""
    return info.format.endswith(TURNED) or _FIRST_INPUT in info.origins.values()


def _has_blank_affine(info: VolumeInfo) -> bool:
    """Whether it has the affine that scripts write when they have none at hand."""
    place = (info.direction, info.voxel_size[1:], info.offset[1:])
    return place == (RAS, (1, 1), (-0.5, -0.5))


def _without_rounding(info: VolumeInfo, first: VolumeInfo) -> VolumeInfo:
    """Put a volume on the first one's grid, where only an affine's rounding keeps it off."""
    grid = first.in_units(info.units)
    sizes, corners = list(info.voxel_size), list(info.offset)
    for axis in range(3 - min(info.ndim, first.ndim), 3):
        size, corner = grid.voxel_size[axis], grid.offset[axis]
        steps = (corners[axis] - corner) / size
        if abs(sizes[axis] / size - 1) < _SIZE_ROUNDING:
            sizes[axis] = size
            if abs(steps - round(steps)) < _AFFINE_ROUNDING:
                corners[axis] = float(exact(corner) + round(steps) * exact(size))
    return info.model_copy(update={"voxel_size": tuple(sizes), "offset": tuple(corners)})


class _Pair:
    """A volume and the first input, in one direction. An output counts as its raw data does."""

    def __init__(self, volume: Volume, first: VolumeInfo, setting: VolumeConfig | None) -> None:
        self._info, self._key, self._first = volume.info, volume.key, first
        self._has_keys = setting is not None
        self._size_given = bool(setting and setting.voxel_size)
        self._offset_given = bool(setting and setting.offset)
        self._axes = slice(-min(volume.info.ndim, first.ndim), None)
        self._own = self._grids(volume.info)
        self._firsts = self._grids(first)
        self._lacks_size = not self._size_given and not all(map(_has_size, (volume.info, first)))

    def placed(self) -> VolumeInfo:
        """Return the volume's info, with the place that it has on the first input."""
        own, first = self._own[0], self._firsts[0]
        has_place = self._offset_given or own.anchor == first.anchor == "stated"
        # Outputs, and many writers, pass on a missing voxel size as 1 with no unit.
        lacks_size = self._lacks_size or any(
            not info.units and set(grid.voxel_size) == {1} and not self._size_given
            for info, grid in ((self._info, own), (self._first, first))
        )
        pairs = [(own, first)]
        if not (self._info.raw_grid and self._first.raw_grid):
            pairs.append((self._own[-1], self._firsts[-1]))
        for one, other in () if has_place else pairs:
            is_same_shape = one.shape[self._axes] == other.shape[self._axes]
            if is_same_shape and (lacks_size or self._is_same_size(one, other)):
                return self._laid_on(one, other)
        self._check_sizes(own, first)
        if has_place or (own.anchor == "stated" and not self._has_keys):
            return self._info
        self._check_corners(own, first)
        # An affine gives a centre, so its 0 is half a voxel from that of a file with no origin.
        if self._info.direction != self._first.direction:
            return self._laid_on(own, first.model_copy(update={"voxel_size": own.voxel_size}))
        return self._info

    def _grids(self, info: VolumeInfo) -> list[Grid]:
        """Return the grid of the raw data, if it is an output, and its own, in the same units."""
        grids = [grid for grid in (info.raw_grid, info) if grid]
        # Beside an affine, the 0 that a program writes by default says nothing of the place. Nor
        # does the offset of an output of an earlier release, which dropped the affine.
        if (self._info.direction or self._first.direction) and not info.direction:
            grids = [
                grid
                if any(grid.offset) and not info.raw_grid
                else grid.model_copy(update={"anchor": "assumed"})
                for grid in grids
            ]
        return [grid.in_units(self._first.units) for grid in grids]

    def _is_same_size(self, one: Grid, other: Grid) -> bool:
        sizes = one.voxel_size[self._axes], other.voxel_size[self._axes]
        return bool(np.allclose(*sizes, rtol=_SIZE_ROUNDING, atol=0))

    def _is_same_extent(self, one: Grid, other: Grid) -> bool:
        gap = np.multiply(one.shape, one.voxel_size) - np.multiply(other.shape, other.voxel_size)
        return bool((abs(gap) <= np.maximum(one.voxel_size, other.voxel_size))[self._axes].all())

    def _laid_on(self, one: Grid, other: Grid) -> VolumeInfo:
        """Move and scale the volume, so that `one` of its grids comes to lie on `other`."""
        info, whole = self._info, self._own[-1]
        if (one.voxel_size, one.offset) == (other.voxel_size, other.offset):
            return info
        sizes, corners = list(info.voxel_size), list(info.offset)
        for axis in range(3)[self._axes]:
            scale = exact(other.voxel_size[axis]) / exact(one.voxel_size[axis])
            inset = exact(whole.offset[axis]) - exact(one.offset[axis])
            sizes[axis], corners[axis] = (
                convert(float(value), self._first.units, info.units)
                for value in (
                    exact(whole.voxel_size[axis]) * scale,
                    exact(other.offset[axis]) + inset * scale,
                )
            )
        moved = {"voxel_size": tuple(sizes), "offset": tuple(corners)}
        origins = {name: _FIRST_INPUT for name in moved if moved[name] != getattr(info, name)}
        warnings = tuple(text for text in info.warnings if "has no voxel size" not in text)
        return info.model_copy(
            update=moved | {"origins": info.origins | origins, "warnings": warnings}
        )

    def _check_sizes(self, own: Grid, first: Grid) -> None:
        info, key = self._info, self._key
        if self._is_same_extent(own, first):
            return
        is_same_size = self._is_same_size(own, first)
        if self._lacks_size and not is_same_size:
            unsized = "input" if _has_size(info) else key
            raise self._unclear(
                "one has no voxel size, or only a part of one", f"{unsized}.voxel_size"
            )
        if is_same_size or bool(info.units) == bool(self._first.units):
            return
        bare = self._first if info.units else info
        usual = "mm" if bare.format.startswith("nifti") else "nm"
        factors = np.divide(own.voxel_size, first.voxel_size)[self._axes]
        is_near = factors.min() < _UNIT_FACTOR and factors.max() > 1 / _UNIT_FACTOR
        is_usual = usual in (info.units, self._first.units) and is_near
        if not (is_usual or (bare is info and self._size_given)):
            raise self._unclear("only one has a unit", f"{key if bare is info else 'input'}.units")

    def _check_corners(self, own: Grid, first: Grid) -> None:
        """Refuse, unless the two begin at one place, and a lost origin can't be the reason."""
        info, fix = self._info, f"{self._key}.offset"
        gaps = abs(np.subtract(own.offset, first.offset)) / np.maximum(
            own.voxel_size, first.voxel_size
        )
        anchors = {own.anchor, first.anchor}
        if anchors != {"assumed"} and gaps[self._axes].max() > 0.5 + _AFFINE_ROUNDING:
            if "disputed" in anchors:
                raise self._unclear("programs disagree on what an MRC's origin means", fix)
            if "overridden" in anchors:
                raise self._unclear("the config overrides the affine of only one", fix)
            raise self._unclear("only one has an origin", fix)
        is_meant = self._size_given or (info.format.startswith(_ARRAY_FORMATS) and _has_size(info))
        if not (is_meant or self._is_same_extent(own, first)):
            unsized = f"{self._key}.voxel_size and " * (not _has_size(info))
            raise self._unclear("they differ in extent, with no origin to go by", unsized + fix)

    def _unclear(self, why: str, keys: str) -> VolumeError:
        fix = f"Set {keys}." if self._has_keys else "Store it with a voxel size, unit and offset."
        return VolumeError(
            f"{self._key}: {without_credentials(self._info.location)} can't be placed on the "
            f"input, as {why}.\n  {self._key}: {self._info.describe()}\n"
            f"  input: {self._first.describe()}\n{fix}"
        )


def _has_size(info: VolumeInfo) -> bool:
    return not (info.size_doubt or info.origins["voxel_size"] == "default")
