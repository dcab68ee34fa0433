"""Builds a `LoadedModel` from a config or from a module in memory."""

import importlib

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.formats import Format, identify
from blockpredict.models.loaders.pytorch.checkpoint import refuse_pickled_module
from blockpredict.models.loaders.pytorch.factory import load_factory
from blockpredict.models.loaders.pytorch.in_memory import wrap_module
from blockpredict.models.loaders.pytorch.pickled import load_pickled

__all__ = ["load_ahead", "load_model", "wrap_module"]

# Each has `load(config, device)`. Imported on demand: their libraries take seconds to start.
_LOADERS = {
    Format.EXPORTED: "pytorch.exported",
    Format.TORCHSCRIPT: "pytorch.torchscript",
    Format.ONNX: "onnx.model",
    Format.BIOIMAGEIO: "bioimageio.model",
    Format.NNUNET: "nnunet.model",
}
_loaded_ahead: dict[str, LoadedModel] = {}  # by its config's JSON


def load_ahead(config: ModelConfig) -> None:
    """Load a factory's model now, for the next `load_model`. A file must wait for its device."""
    if config.file is None:
        _loaded_ahead[config.model_dump_json()] = load_factory(config)


def load_model(config: ModelConfig, device: str = "cpu") -> LoadedModel:
    """Load the model that a config names, on the CPU.

    `device` is where it will run, which some formats must know when they load.
    """
    ahead = _loaded_ahead.get(config.model_dump_json()) if _loaded_ahead else None
    _loaded_ahead.clear()  # the engine changes a model, so it serves once
    if config.file is None:
        return ahead or load_factory(config)
    key = "model.file"
    found = identify(config.file, key)
    if (config.folds or config.trainer) and found is not Format.NNUNET:
        raise ModelError(
            f"model.{'folds' if config.folds else 'trainer'} is for {Format.NNUNET.value}, but "
            f"{config.file} is {found.value}. Remove it."
        )
    if found is Format.CHECKPOINT:
        if config.trust_pickle and (pickled := load_pickled(config.file, key)):
            return pickled
        refuse_pickled_module(config.file, key)
    if found not in _LOADERS:
        raise ModelError(
            f"{key}: {config.file} is {found.value}, not a model that can run by itself.\n"
            "Give it as `model.weights`, with the net's class as `model.factory` (file.py:name)."
        )
    loader = importlib.import_module(f"{__name__}.{_LOADERS[found]}")
    model: LoadedModel = loader.load(config, device)
    return model
