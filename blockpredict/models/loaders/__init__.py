"""Builds a `LoadedModel` from a config. This module does not import torch, which takes seconds."""

from typing import TYPE_CHECKING

from blockpredict import tables
from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.models.loaders.model_file import all_loaders, identify

if TYPE_CHECKING:
    from blockpredict.models.loaded import LoadedModel

_KEY = "model.file"
_loaded_ahead: dict[str, "LoadedModel"] = {}  # by its config's JSON


def load_ahead(config: ModelConfig) -> None:
    """Load a factory's model now, for the next `load_model`. A file must wait for its device."""
    if config.file is None:
        _loaded_ahead[config.model_dump_json()] = load_model(config)


def load_model(config: ModelConfig, device: str = "cpu") -> "LoadedModel":
    """Load the model that a config names, on the CPU.

    `device` is where it will run, which some formats must know when they load.
    """
    ahead = _loaded_ahead.get(config.model_dump_json()) if _loaded_ahead else None
    _loaded_ahead.clear()  # the engine changes a model, so it serves once
    if config.file is None:
        from blockpredict.models.loaders.pytorch.factory import load_factory

        return ahead or load_factory(config)
    found = identify(config.file, _KEY)
    for other in all_loaders():
        if keys := [key for key in other.keys if getattr(config, key) and key not in found.keys]:
            raise ModelError(
                f"model.{keys[0]} is for {other.description}, but {config.file} is "
                f"{found.description}. Remove it."
            )
    model: LoadedModel = tables.load(found.load)(config, device)
    return model
