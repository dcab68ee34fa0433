"""Filling in the keys that a model's recipe decides, where the config has none."""

from blockpredict.config import Config, OutputConfig, key_of
from blockpredict.errors import ConfigError
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.recipe import Classes


def with_recipe(config: Config, model: LoadedModel) -> Config:
    """Return the config with the model's normalisation, overlap, flips and kind of outputs."""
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
        for each in config.input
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
