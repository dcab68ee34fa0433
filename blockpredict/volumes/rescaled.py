"""`model.diameter`: an input resized as Cellpose does it, so that its cells have the net's size."""

from collections.abc import Sequence

from blockpredict.config import ModelConfig
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import triple
from blockpredict.volumes.resampled import LARGEST_FACTOR, ResampledVolume, stretched
from blockpredict.volumes.volume import Volume

_LINEAR = (1, 1, 1)  # also where it shrinks


class RescaledVolume(ResampledVolume):
    """A volume that is stretched to a whole number of voxels, and keeps its own statistics."""

    @property
    def for_statistics(self) -> Volume:
        return self._level


def at_diameter(volumes: Sequence[Volume], model: ModelConfig, trained: float) -> list[Volume]:
    """Resize the inputs from `model.diameter` to the `trained` one."""
    try:
        return [_rescaled(volume, model, trained) for volume in volumes]
    except BaseException:
        for volume in volumes:
            volume.close()
        raise


def _rescaled(volume: Volume, model: ModelConfig, trained: float) -> Volume:
    assert model.diameter
    info, factor = volume.info, trained / model.diameter
    if max(factor, 1 / factor) > LARGEST_FACTOR:
        raise ConfigError(
            f"model.diameter is {model.diameter:g}, and the net takes cells of {trained:g} pixels: "
            f"over {LARGEST_FACTOR} times as much or as little. Give it in the input's pixels."
        )
    sections, *sides = info.shape
    lengths = [sections, *(side * factor for side in sides)]
    if len(model.planes) > 1 and info.ndim == 3:
        if info.size_doubt:
            raise ConfigError(
                f"model.diameter with planes needs the distance of sections, but {volume.key} "
                f"{info.size_doubt}. Set {volume.key}.voxel_size."
            )
        lengths[0] = sections * (info.voxel_size[0] / info.voxel_size[2]) * factor
    shape = triple([max(1, int(length)) for length in lengths])
    if shape == info.shape:
        return volume
    return RescaledVolume(volume, volume, stretched(info, shape, _LINEAR, _LINEAR))
