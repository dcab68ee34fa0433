"""A whole module that `torch.save` pickled. Loading it runs code, so the config must trust it."""

from pathlib import Path

import torch

from blockpredict.config import ModelConfig
from blockpredict.config.user_code import exit_as_error
from blockpredict.errors import ModelError, describe
from blockpredict.models.digest import class_files, digest_of, digest_of_files
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.in_memory import (
    ready_for_inference,
    refuse_lazy,
    refuse_non_finite,
)
from blockpredict.models.loaders.model_file import identify
from blockpredict.models.loaders.pytorch.checkpoint import STATE_KEYS, refuse_pickled_module

_KEY = "model.file"


def load(config: ModelConfig, device: str) -> LoadedModel:
    if config.trust_pickle and (model := _module_in(str(config.file))):
        return model
    refuse_pickled_module(str(config.file), _KEY)
    return refuse_weights(config, device)


def refuse_weights(config: ModelConfig, device: str) -> LoadedModel:
    raise ModelError(
        f"{_KEY}: {config.file} is {identify(str(config.file), _KEY).description}, not a model "
        "that can run by itself.\n"
        "Give it as `model.weights`, with the net's class as `model.factory` (file.py:name)."
    )


def _module_in(path: str) -> LoadedModel | None:
    """Load the module in a checkpoint. Return None if it has none, as with a state dict."""
    subject = f"{_KEY}: {path}"
    try:
        with exit_as_error():
            content = torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"{subject} needs code that can't be imported ({describe(error)}).\nInstall it, or "
            "add its folder to PYTHONPATH. If the class was defined in the training script "
            "(`__main__`), save `model.state_dict()` there, and give it as `model.weights`."
        ) from error
    except Exception as error:
        raise ModelError(
            f"{subject} can't be loaded ({describe(error)}).\n"
            "If training is still writing it, wait; otherwise copy or save it again."
        ) from error
    places = [content.get(name) for name in STATE_KEYS] if isinstance(content, dict) else [content]
    module = next((place for place in places if isinstance(place, torch.nn.Module)), None)
    if module is None:
        return None
    refuse_lazy(module, subject, "Save it again after training.")
    member = ready_for_inference(module, subject)
    refuse_non_finite(member, subject)
    code = class_files(member)
    digest = digest_of(digest_of_files({Path(path)}), digest_of_files(code))
    return LoadedModel((member,), digest, "torch module", frozenset({Path(path), *code}))
