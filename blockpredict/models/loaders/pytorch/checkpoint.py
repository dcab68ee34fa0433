"""Finding the state dict in a checkpoint, however its trainer saved it."""

import warnings
import zipfile
from typing import Any

import torch

from blockpredict.errors import ModelError, describe
from blockpredict.models.loaders.model_file import Loader, first_few, identify
from blockpredict.models.loaders.pytorch import CHECKPOINT, SAFETENSORS, inert_pickle
from blockpredict.models.loaders.pytorch.inert_pickle import Placeholder

# gunpowder, Lightning, DaCapo, and then the names that home-made trainers use.
STATE_KEYS = (
    "model_state_dict",
    "state_dict",
    "model",
    "model_state",
    "network_weights",
    "net",
    "module",
)
_SAVE_STATE = "`torch.save(model.state_dict(), path)`"


def read_state(path: str, key: str) -> dict[str, Any]:
    """Read a checkpoint's state dict.

    The tensors may be memory-mapped from the file: copy them, and keep no reference.
    """
    found = identify(path, key)
    if not found.is_state_dict:
        raise ModelError(
            f"{key}: {path} is {found.description}, which holds the whole model.\n"
            "Give it as `model.file`, and remove `factory`, `args` and `weights`."
        )
    state = _state_in(_read(path, key, found), f"{key}: {path}")
    for name, value in state.items():
        if foreign := _first_placeholder(value):
            raise ModelError(
                f"{key}: {path} holds `{name}` as a {foreign.origin}, and building that would run "
                f"code from the file. Save tensors and plain values alone, with {_SAVE_STATE}."
            )
    return state


def read_checkpoint(path: str, key: str) -> Any:
    """Read all that a trainer saved. What is not a tensor or a plain value is a `Placeholder`."""
    return _read(path, key, identify(path, key))


def refuse_pickled_module(path: str, key: str) -> None:
    """Raise if the checkpoint is a whole module, for which the usual advice would mislead."""
    _refuse_module(_read(path, key, CHECKPOINT), f"{key}: {path}")


def _read(path: str, key: str, found: Loader) -> Any:
    try:
        if found is SAFETENSORS:
            from safetensors.torch import load_file

            return load_file(path)
        with warnings.catch_warnings(action="ignore"):
            return torch.load(
                path,
                map_location="cpu",
                pickle_module=inert_pickle,
                weights_only=False,
                mmap=zipfile.is_zipfile(path),
            )
    except Exception as error:
        raise ModelError(
            f"{key}: {path} starts like {found.description}, but is truncated or damaged "
            f"({describe(error)}).\nIf training is still writing it, wait; otherwise copy it "
            f"again, or save it again with {_SAVE_STATE}."
        ) from error


def _refuse_module(content: Any, subject: str) -> None:
    if isinstance(content, Placeholder) and content.is_module:
        raise ModelError(
            f"{subject} holds a whole pickled module ({content.origin}), and loading that would "
            "run code from the file.\nIf you trust it, give it as `model.file`, with "
            f"`model.trust_pickle: true`. Or save it with {_SAVE_STATE}, and give that as "
            "`model.weights` and its class as `model.factory`."
        )


def _state_in(content: Any, subject: str) -> dict[str, Any]:
    _refuse_module(content, subject)
    entries = content.entries if isinstance(content, Placeholder) else content
    if not isinstance(entries, dict):
        raise ModelError(
            f"{subject} holds a {type(content).__name__}, not a state dict. "
            f"Save the weights with {_SAVE_STATE}."
        )
    for name in STATE_KEYS:
        if _holds_weights(entries.get(name)):
            return _state_in(entries[name], subject)
    if not entries or any(isinstance(value, torch.Tensor) for value in entries.values()):
        return {str(name): value for name, value in entries.items()}
    raise ModelError(
        f"{subject} has no weights at its top, nor under {', '.join(STATE_KEYS[:3])}. It has: "
        f"{first_few(list(map(str, entries)), 12)}.\nSave the right one alone, with {_SAVE_STATE}."
    )


def _holds_weights(value: Any) -> bool:
    """Whether a value contains tensors. Trainers also store names and settings under `model`."""
    if isinstance(value, Placeholder):
        return value.is_module or _holds_weights(value.entries)
    return isinstance(value, dict) and any(
        isinstance(item, torch.Tensor) or _holds_weights(item) for item in value.values()
    )


def _first_placeholder(value: Any) -> Placeholder | type[Placeholder] | None:
    if isinstance(value, Placeholder) or (
        isinstance(value, type) and issubclass(value, Placeholder)
    ):
        return value
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return next(filter(None, map(_first_placeholder, value)), None)
    return None
