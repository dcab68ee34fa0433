"""Refusing `model.planes` where the planes' results can't be averaged."""

from blockpredict.config import ModelConfig
from blockpredict.errors import ConfigError
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.geometry.volume_info import VolumeInfo


def check_planes(settings: ModelConfig, model: ModelInfo, first: VolumeInfo) -> None:
    if settings.planes and (reason := _why_not_averaged(settings, model, first)):
        raise ConfigError(
            f"model.planes is [{', '.join(settings.planes)}], but {reason}. Remove it."
        )


def _why_not_averaged(settings: ModelConfig, model: ModelInfo, first: VolumeInfo) -> str | None:
    if model.ndim == 3:
        return "the model is 3D"
    if settings.planes == ("yx",):
        return None
    if first.ndim == 2:
        return "the input is a 2D image"
    if any(axis.scale != 1 for axis in model.axes):
        return "the model's result has another voxel size than its input, so each plane has its own"
    if model.neighborhoods:
        return "a neighborhood names affinities, which join other voxels on each plane"
    return None
