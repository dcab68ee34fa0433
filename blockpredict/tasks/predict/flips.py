"""Refusing `model.flips` where the mirrored passes would not line up with the plain one."""

from collections.abc import Sequence

from blockpredict.config import key_of
from blockpredict.errors import ConfigError
from blockpredict.geometry.mirroring import Mirror, Mirroring
from blockpredict.tasks.predict.plan import PredictOutput


def check_flips(mirroring: Mirroring, model_ndim: int, outputs: Sequence[PredictOutput]) -> None:
    for index in mirroring.flips:
        if reason := _why_not_mirrored(mirroring, index, model_ndim):
            name = "zyx"[index]
            raise ConfigError(f"model.flips has {name}, but {reason}. Remove {name} from it.")
    for number in range(len(outputs)):
        for mirror in mirroring.mirrors:
            _check_affinities(mirroring, mirror, outputs, number)


def _why_not_mirrored(mirroring: Mirroring, index: int, model_ndim: int) -> str | None:
    axis = mirroring.axes[index]
    if index < 3 - model_ndim:
        return "the model is 2D"
    if mirroring.by_tile and axis.shrink * axis.scale.numerator % 2:
        return "the model crops more from one side of a tile than from the other"
    on_grid = mirroring.input_lengths[index] * axis.scale == mirroring.output_lengths[index]
    if mirroring.of_volume and not on_grid:
        return f"the input's length times the model's scale, {axis.scale}, is not a whole number"
    return None


def _check_affinities(
    mirroring: Mirroring, mirror: Mirror, outputs: Sequence[PredictOutput], number: int
) -> None:
    output, key = outputs[number], key_of("output", number, len(outputs))
    names = " and ".join("zyx"[axis] for axis in mirror)
    for channel in output.channels:
        source = mirroring.source(number, channel, mirror)
        if source is None:
            raise ConfigError(
                f"The neighborhood has {list(mirroring.offsets(number)[channel])}, but not its "
                f"mirror image along {names}, so a mirrored pass lacks that affinity. Remove axes "
                f"from model.flips, or channel {channel} from {key}.channels."
            )
        if source.channel not in output.channels:
            raise ConfigError(
                f"Mirroring {names} swaps the affinities in channels {channel} and "
                f"{source.channel}. Add {source.channel} to {key}.channels."
            )
