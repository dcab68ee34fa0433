"""Finding out what a model was trained on, without building it."""

import os
from pathlib import Path

from blockpredict.config import ModelConfig
from blockpredict.geometry.trained_input import TrainedInput


def is_results_folder(location: str | Path | None) -> bool:
    """Whether a path is what nnU-Net v2 leaves after training."""
    # Not `Path.is_file`, which raises for a folder that may not be entered.
    return location is not None and os.path.isfile(Path(location, "plans.json"))  # noqa: PTH113


def trained_input(config: ModelConfig) -> TrainedInput | None:
    """Return how the model's folder prepares its input. Only nnU-Net's says."""
    if not is_results_folder(config.file):
        return None
    from blockpredict.models.loaders.nnunet.folder import read_folder  # torch takes seconds

    return read_folder(config).trained_input()
