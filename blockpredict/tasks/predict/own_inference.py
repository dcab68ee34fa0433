"""Filling in the keys that a model's own way of predicting decides, where the config has none."""

from blockpredict.config import Config, OutputConfig, key_of
from blockpredict.errors import ConfigError
from blockpredict.models.loaded import LoadedModel, OwnInference


def with_own_inference(config: Config, model: LoadedModel) -> Config:
    """Return the config with the model's overlap and flips, and labels on the input's grid."""
    own, given = model.inference, config.model
    if own is None:
        return config
    if given.neighborhood or any(output.neighborhood for output in config.output):
        raise ConfigError(f"A neighborhood is set, but an {model.kind} has no affinities.")
    settings = {
        "overlap": own.overlap if given.overlap is None else given.overlap,
        "flips": given.flips if "flips" in given.model_fields_set else own.flips,
    }
    outputs = tuple(
        _output(output, key_of("output", index, len(config.output)), config, own)
        for index, output in enumerate(config.output)
    )
    return config.model_copy(update={"model": given.model_copy(update=settings), "output": outputs})


def _output(output: OutputConfig, key: str, config: Config, own: OwnInference) -> OutputConfig:
    """Make an output labels, unless one of its keys asks for probabilities."""
    given, activation = output.model_fields_set, output.activation
    if output.denormalize:
        raise ConfigError(f"{key}.denormalize is set, but an nnU-Net gives classes. Remove it.")
    if activation is None and config.model.activation != "none":
        activation = config.model.activation
    wants_values = activation or output.channels or output.channel_names or "range" in given
    is_float = str(output.dtype).startswith("float")
    argmax = output.argmax if "argmax" in given else not (wants_values or is_float)
    if argmax and own.region_labels and (output.channels or activation not in (None, "none")):
        raise ConfigError(
            f"{key} has argmax, which paints all of the nnU-Net's regions in their order. "
            "Remove its channels and activation, or set argmax to false."
        )
    if not argmax and activation is None:
        activation = "sigmoid" if own.region_labels else "softmax"
    grid = output.grid if "grid" in given else "input"
    return output.model_copy(update={"argmax": argmax, "activation": activation, "grid": grid})
