"""Putting a state dict into a module, strictly, whatever wrappers the trainer had around it."""

import itertools
import re
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from blockpredict.config.user_code import exit_as_error
from blockpredict.errors import ModelError, describe
from blockpredict.models.loaders.model_file import first_few
from blockpredict.models.loaders.pytorch.checkpoint import read_state

# What torch.compile, DataParallel and Lightning add to a key, the least ambiguous first.
_WRAPPERS = ("_orig_mod", "module", "model")
# Children that a training module has beside its net.
_FOR_TRAINING = re.compile(r"[^.]*(loss|criterion|metric)[^.]*\.", re.IGNORECASE)


def load_weights(
    module: torch.nn.Module,
    path: str,
    key: str,
    may_lack: Collection[str] | None = None,
    advice: str = "Give the `model.factory` and `model.args` that it was trained with.",
) -> None:
    """Load a checkpoint into a module, or raise an error that names the keys that differ.

    With `may_lack`, the file need not hold those keys, and its extra keys are ignored.
    """
    expected = module.state_dict(keep_vars=True)
    state = _renamed(read_state(path, key), expected)
    _fill_in_redundant(state, expected)
    if may_lack is not None and any(name in state for name, _ in module.named_parameters()):
        own = {name: expected[name] for name in may_lack}
        state = OrderedDict(own | {name: state[name] for name in expected if name in state})
    if mismatches := _mismatches(state, expected):
        raise ModelError(
            f"{key}: {path} does not fit the net that was built.\n{mismatches}\n{advice}"
        )
    # Without the layers' versions, some would take the keys for those of an old torch.
    vars(state)["_metadata"] = getattr(expected, "_metadata", None)
    try:
        with exit_as_error():
            module.load_state_dict(state)
    except Exception as error:
        raise ModelError(
            f"{key}: loading {path} into the net failed with {describe(error)}\n{advice}"
        ) from error


def _renamed(state: dict[str, Any], expected: Collection[str]) -> OrderedDict[str, Any]:
    """Return the state with its keys renamed to match the expected ones best.

    The first of equally good renamings wins, so a real child called `model` keeps its name.
    """
    candidates = (
        OrderedDict(zip(names, part.values(), strict=True))
        for part in (state, *_only_child(state))
        for names in _candidate_keys(part, expected)
    )
    return min(candidates, key=lambda candidate: len(set(candidate) ^ set(expected)))


def _only_child(state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the state of a training module's only child, such as `self.net`, and so on down."""
    names = [name for name in state if not _FOR_TRAINING.match(name)]
    prefix = ""
    for parent, *others in map(set, zip(*(name.split(".")[:-1] for name in names), strict=False)):
        if others:
            return
        prefix += f"{parent}."
        yield {name.removeprefix(prefix): state[name] for name in names}


def _candidate_keys(saved: Collection[str], expected: Collection[str]) -> Iterator[list[str]]:
    """Yield the saved keys with each choice of wrapper prefixes removed or added."""
    prefixes = sorted({prefix for name in saved for prefix in _wrapper_prefixes(name)} | {""})
    for count in range(len(_WRAPPERS) + 1):
        ignored = _WRAPPERS[:count]
        own = {_without(name, ignored): name for name in expected}
        if len(own) < len(expected):
            return
        for prefix in prefixes:
            names = [own.get(_without(n.removeprefix(prefix), ignored), n) for n in saved]
            if len(set(names)) == len(names):
                yield names


def _wrapper_prefixes(name: str) -> Iterator[str]:
    wrappers = itertools.takewhile(_WRAPPERS.__contains__, name.split(".")[:-1])
    return itertools.accumulate(f"{wrapper}." for wrapper in wrappers)


def _without(name: str, wrappers: Collection[str]) -> str:
    *parents, leaf = name.split(".")
    return ".".join([*(parent for parent in parents if parent not in wrappers), leaf])


def _fill_in_redundant(state: dict[str, Any], expected: dict[str, Any]) -> None:
    """Add the keys that a valid file may omit.

    safetensors stores a shared tensor once, and old checkpoints lack BatchNorm's counter.
    """
    saved = {id(own): state[name] for name, own in expected.items() if name in state}
    for name, own in expected.items():
        if isinstance(own, torch.Tensor) and id(own) in saved:
            state.setdefault(name, saved[id(own)])
        elif name.endswith("num_batches_tracked"):
            state.setdefault(name, own)


def _mismatches(state: dict[str, Any], expected: dict[str, Any]) -> str:
    mismatches = {
        "Missing from the file": [name for name in expected if name not in state],
        "Unexpected in the file": [name for name in state if name not in expected],
        "Of another shape": [
            f"{name} ({_shape(state[name])} in the file, {_shape(own)} in the net)"
            for name, own in expected.items()
            if name in state
            and isinstance(own, torch.Tensor)
            and not is_lazy(own)
            and not name.endswith("_extra_state")
            and _shape(state[name]) != _shape(own)
        ],
    }
    return "\n".join(
        f"  {kind}: {first_few(names, 4)}" for kind, names in mismatches.items() if names
    )


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, torch.Tensor) else type(value).__name__
