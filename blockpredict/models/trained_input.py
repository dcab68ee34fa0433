"""Finding out what a model was trained on, without building it."""

from blockpredict import tables
from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.geometry.trained_input import TrainedInput
from blockpredict.models.loaders.model_file import identify


def trained_input(config: ModelConfig) -> TrainedInput | None:
    """Return how the model's input was prepared in training, if its file says. No net is built."""
    try:
        name = config.file and identify(config.file, "model.file").trained_input
    except ModelError:
        return None  # `load_model` reports it, if the model is needed at all
    return tables.load(name)(config) if name else None
