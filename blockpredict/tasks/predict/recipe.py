"""Filling in the keys that a model's recipe decides, where the config has none."""

from collections.abc import Sequence
from typing import get_args

from blockpredict.config import Config, InputConfig, OutputConfig, Padding, key_of
from blockpredict.errors import ConfigError
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.recipe import Classes


def with_recipe(config: Config, model: LoadedModel, started: Config | None) -> Config:
    """Return the config with the recipe's keys. `started` is that of a run that is to resume."""
    recipe, given, outputs = model.recipe, config.model, config.output
    settings: dict[str, object] = {}
    if recipe.overlap is not None and given.overlap is None:
        settings["overlap"] = recipe.overlap
    if recipe.flips and "flips" not in given.model_fields_set:
        settings["flips"] = recipe.flips
    if recipe.vectors and given.vectors is None:
        settings["vectors"] = recipe.vectors
    inputs = tuple(
        each.model_copy(update={"normalize": recipe.normalize})
        if recipe.normalize and each.normalize is None
        else each
        for each in _padded(config, model, started)
    )
    if recipe.classes or recipe.is_on_input_grid:
        outputs = tuple(
            each if "grid" in each.model_fields_set else each.model_copy(update={"grid": "input"})
            for each in outputs
        )
    if recipe.classes:
        if given.neighborhood or any(output.neighborhood for output in outputs):
            raise ConfigError(
                f"A neighborhood is set, but this model ({model.kind}) has no affinities."
            )
        outputs = tuple(
            _output(output, key_of("output", index, len(outputs)), config, recipe.classes)
            for index, output in enumerate(outputs)
        )
    return config.model_copy(
        update={"model": given.model_copy(update=settings), "input": inputs, "output": outputs}
    )


def check_channels(model: LoadedModel, inputs: Sequence[VolumeInfo]) -> None:
    """Refuse inputs that the recipe has no place for."""
    if not (most := model.recipe.most_channels):
        return
    if len(inputs) > 1:
        raise ConfigError(
            f"A {model.kind} takes one input, but there are {len(inputs)}. Give the files of its "
            "channels as one: `input: {path: [cells.tif, nuclei.tif]}`."
        )
    if inputs[0].channels > most:
        raise ConfigError(
            f"This {model.kind} takes up to {most} channel(s), but the input has "
            f"{inputs[0].channels}. Choose them with input.channels, counting from 0: first the "
            "one to segment, then any of nuclei."
        )


def _padded(config: Config, model: LoadedModel, started: Config | None) -> list[InputConfig]:
    """Give the recipe's padding to each input that sets none. A started run keeps its own."""
    inputs, pads = list(config.input), model.recipe.pads(len(config.input))
    earlier = dict(enumerate(started.input if started else ()))
    for index, (setting, own) in enumerate(zip(config.input, pads, strict=True)):
        started_with_default = index in earlier and earlier[index].pad == setting.pad
        if own is None or "pad" in setting.model_fields_set or started_with_default:
            continue
        if own not in get_args(Padding):
            raise ConfigError(
                f"The {model.kind} pads its input with {own}, which is not supported. Set "
                f"{key_of('input', index, len(inputs))}.pad to one of: "
                f"{', '.join(get_args(Padding))}."
            )
        inputs[index] = setting.model_copy(update={"pad": own})
    return inputs


def _output(output: OutputConfig, key: str, config: Config, own: Classes) -> OutputConfig:
    """Make an output labels, unless one of its keys asks for probabilities."""
    given, activation = output.model_fields_set, output.activation
    if output.denormalize:
        raise ConfigError(f"{key}.denormalize is set, but the model gives classes. Remove it.")
    if activation is None and config.model.activation != "none":
        activation = config.model.activation
    wants_values = activation or output.channels or output.channel_names or "range" in given
    is_float = str(output.dtype).startswith("float")
    argmax = output.argmax if "argmax" in given else not (wants_values or is_float)
    if argmax and own.region_labels and (output.channels or activation not in (None, "none")):
        raise ConfigError(
            f"{key} has argmax, which paints all of the model's regions in their order. "
            "Remove its channels and activation, or set argmax to false."
        )
    if not argmax and activation is None:
        activation = "sigmoid" if own.region_labels else "softmax"
    return output.model_copy(update={"argmax": argmax, "activation": activation})
