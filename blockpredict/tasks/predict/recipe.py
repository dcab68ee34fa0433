"""Filling in the keys that a model's recipe decides, where the config has none."""

from typing import get_args

from blockpredict.config import Config, InputConfig, OutputConfig, Padding, key_of
from blockpredict.errors import ConfigError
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
    inputs = tuple(
        each.model_copy(update={"normalize": recipe.normalize})
        if recipe.normalize and each.normalize is None
        else each
        for each in _padded(config, model, started)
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
    grid = output.grid if "grid" in given else "input"
    return output.model_copy(update={"argmax": argmax, "activation": activation, "grid": grid})
