"""Finding out what a model was trained on, without building it."""

from blockpredict import tables
from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.geometry.trained_input import TrainedInput
from blockpredict.models.loaders.model_file import Loader, identify


def trained_input(config: ModelConfig) -> TrainedInput | None:
    """Return how the model's input was prepared in training, if its file says."""
    name = (loader := _loader(config)) and loader.trained_input
    return tables.load(name)(config) if name else None


def trained_diameter(config: ModelConfig) -> float | None:
    """Return the pixels across the cells that the net takes, if its file says."""
    name = (loader := _loader(config)) and loader.trained_diameter
    return tables.load(name)(config) if name else None


def _loader(config: ModelConfig) -> Loader | None:
    try:
        return identify(config.file, "model.file") if config.file else None
    except ModelError:
        return None  # `load_model` reports it, if the model is needed at all
