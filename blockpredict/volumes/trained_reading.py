"""How the reader that an nnU-Net was trained with would take an input: its turn and its spacing."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from blockpredict.config import InputConfig, ModelConfig
from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError, VolumeError, describe
from blockpredict.geometry.trained_input import TrainedInput
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.volumes.resampled import check_factor, model_grid
from blockpredict.volumes.turned import RAS, Turn, turned
from blockpredict.volumes.volume import Volume

Spacings = tuple[list[float], list[float]]  # the input's and the net's, in the same units

_ODD_FACTOR = 4  # between the input's spacing and that of the training data
_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}  # to which ITK converts
_IMAGE_THICKNESS = 999  # what nnU-Net gives a 2D image, in its longest pixel sides


def reader_turn(info: VolumeInfo, setting: InputConfig, trained: TrainedInput) -> Turn:
    """Return the turn to RAS of a reader that reorients. An array with no direction has none."""
    if not trained.reorients or info.ndim == 2:
        return Turn()
    header, is_itk = _nifti_header(info, setting), trained.reader.startswith("SimpleITK")
    if header is None:
        return _turn(np.flip(info.direction).T, is_itk) if info.direction else Turn()
    steps = header.get_best_affine()[:3, :3]  # with neither form, it is LAS
    if is_itk and not (header["sform_code"] or header["qform_code"]):
        steps = np.diag([-1.0, -1.0, 1.0])
    turn, unit = _turn(steps, is_itk), steps / np.linalg.norm(steps, axis=0)
    # Otherwise ITK may prefer the qform, by tolerances that differ between its versions.
    takes_sform = header["sform_code"] == 1 and np.allclose(unit.T @ unit, np.eye(3), atol=1e-4)
    may_take_qform = is_itk and header["qform_code"] and not takes_sform
    if may_take_qform and _turn(header.get_qform()[:3, :3], is_itk) != turn:
        raise VolumeError(
            f"The nnU-Net turns its input to RAS, but the sform and the qform of {info.location} "
            "have different orientations. Save the file with the right affine in both."
        )
    return turn


def _turn(steps: np.ndarray, is_itk: bool) -> Turn:
    """`steps` has a column for x, y and z. On oblique axes, the two libraries can differ."""
    if is_itk:
        return Turn.towards(np.flip(steps / np.linalg.norm(steps, axis=0)).T.tolist(), RAS)
    import nibabel  # slow to import, and every command imports this module

    orientation: Any = nibabel.io_orientation
    axes, signs = orientation(np.pad(steps, (0, 1)))[::-1].T
    order = np.argsort(-axes).tolist()
    return Turn(tuple(order), tuple(bool(signs[old] < 0) for old in order))


def reader_spacings(
    volume: Volume, turn: Turn, setting: InputConfig, model: ModelConfig, trained: TrainedInput
) -> Spacings:
    """Return the spacings along the turned axes."""
    read = _as_its_reader_has_it(volume.info, turn, setting, model, trained)
    old, new = _spacings(turned(volume, turn), read, model, trained)
    if volume.info.ndim == 2:
        old[0] = new[0] = _IMAGE_THICKNESS * max(old[1:])
    return old, new


def _spacings(
    volume: Volume, read: list[float] | None, model: ModelConfig, trained: TrainedInput
) -> Spacings:
    info, first = volume.info, 3 - volume.info.ndim
    usual, asked = trained.usual_spacing, trained.spacing
    has_none = info.origins["voxel_size"] == "default" and set(usual[first:]) == {1}
    if not (read or model.voxel_size) and (trained.ignores_spacing or has_none):
        if model.units:
            raise ConfigError(
                "model.units is set, but the nnU-Net counts this input in voxels. Remove it, or "
                "give the size of the voxels that it was trained on as model.voxel_size."
            )
        return [1.0] * 3, [n or 1.0 for n in asked]
    # nnU-Net's sizes from a NIfTI header have been through float32, which can decide a rounding.
    is_nifti = info.format.startswith("nifti")
    old = read or [float(np.float32(n)) if is_nifti else n for n in info.voxel_size]
    sizes = model.voxel_size or tuple(n or 1.0 for n in asked[first:])
    if read:
        sizes = (1.0, *sizes)[-3:]
        rows = zip(sizes, info.voxel_size, old, strict=True)
        grid = info.model_copy(update={"voxel_size": tuple(n * own / a for n, own, a in rows)})
    else:
        grid = model_grid(model.model_copy(update={"voxel_size": sizes}), volume)
        sizes = grid.voxel_size
    is_kept = [i < first or (not model.voxel_size and asked[i] is None) for i in range(3)]
    new = [a if kept else b for a, b, kept in zip(old, sizes, is_kept, strict=True)]
    check_factor(max(max(a / b, b / a) for a, b in zip(old, new, strict=True)), volume, grid)
    pairs = [pair for *pair, kept in zip(old, usual, is_kept, strict=True) if not kept]
    is_odd = all(max(a / b, b / a) >= _ODD_FACTOR for a, b in pairs)
    if is_odd and not (read or model.units or model.voxel_size):
        raise ConfigError(
            f"The nnU-Net was trained on a spacing of about {format_list(usual[first:])}, in units "
            f"that it does not name, but {volume.key} has {format_list(old[first:])}. Set "
            "model.units to the units of its training data; or, if that had none, "
            "model.voxel_size to the size of the voxels that the net is to see."
        )
    return old, new


def _as_its_reader_has_it(
    info: VolumeInfo, turn: Turn, setting: InputConfig, model: ModelConfig, trained: TrainedInput
) -> list[float] | None:
    """Return the spacing in the net's own units, if the input is a file that its reader takes."""
    if model.voxel_size or setting.voxel_size:
        return None
    if trained.reader == "Tiff3DIO":
        return _from_spacing_file(setting) if info.ndim == 3 else None
    header = _nifti_header(info, setting)
    if header is None or trained.ignores_spacing or model.units:
        return None
    sides, factor = [*header.get_zooms()[: info.ndim], 1][:3], 1.0
    if trained.reader.startswith("SimpleITK"):  # nibabel keeps the header's numbers
        factor = _MILLIMETRES.get(header.get_xyzt_units()[0], 1.0)
    elif turn != Turn():
        sides = list(np.linalg.norm(header.get_best_affine()[:3, :3], axis=0).astype(np.float32))
    return [float(sides[2 - axis]) * factor for axis in turn.order]


def _nifti_header(info: VolumeInfo, setting: InputConfig) -> Any:
    """Return the first file's header, if it is a NIfTI whose axes are as the header says."""
    if not info.format.startswith("nifti") or setting.axes:
        return None
    import nibabel

    return nibabel.load(setting.paths[0]).header


def _from_spacing_file(setting: InputConfig) -> list[float] | None:
    """Read `cell.json`, if it lies beside `cell_0000.tif`."""
    named = setting.path and re.fullmatch(r"(?i)(.*)_\d{4}\.tiff?", str(setting.paths[0]))
    if not named or not (file := Path(f"{named[1]}.json")).is_file():
        return None
    try:
        z, y, x = map(float, json.loads(file.read_bytes())["spacing"])
        if not all(0 < side < math.inf for side in (z, y, x)):
            raise ValueError(f"{[z, y, x]} is not positive")
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise VolumeError(
            f"{file} is nnU-Net's spacing file for the input, but can't be used "
            f'({describe(error)}). Make it {{"spacing": [z, y, x]}}, or set input.voxel_size.'
        ) from error
    return [z, y, x]
