"""A model that the user's own code builds, with weights from checkpoints."""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from blockpredict.config import ModelConfig, key_of
from blockpredict.config.arguments import texts_in
from blockpredict.config.settings_files import SettingsFiles
from blockpredict.config.user_code import imported
from blockpredict.errors import ModelError, describe
from blockpredict.models.digest import (
    class_files,
    digest_of,
    digest_of_files,
    digest_of_state,
    unsaved_buffers,
)
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.in_memory import (
    ready_for_inference,
    refuse_lazy,
    refuse_non_finite,
)
from blockpredict.models.loaders.model_file import first_few, identify
from blockpredict.models.loaders.pytorch.weights import load_weights


def load_factory(config: ModelConfig, strict: bool = True) -> LoadedModel:
    """Build the model with `model.factory`, and load each of `model.weights` into a member.

    Unless `strict`, a checkpoint may have extra keys, and lack those that the factory sets.
    """
    assert config.factory is not None
    count = len(config.weights)
    weights = {key_of("model.weights", i, count): path for i, path in enumerate(config.weights)}
    for key, path in weights.items():
        identify(path, key)  # a wrong path should not wait for a large net to be built
    with _random_state_kept(), imported(config.factory, "model.factory") as (factory, code):
        builder = _Builder(factory, config)
        members = builder.trained(weights, strict) if weights else [builder.self_contained()]
        code.beside |= class_files(members[0])
        settings = builder.settings_files()
        settings_digests = settings.digests()
    files = frozenset(
        {*map(Path, config.weights), *code.beside, *code.further, *settings.sources()}
    )
    core = digest_of([digest_of_state(member) for member in members], digest_of_files(code.beside))
    if code.further <= code.beside and not any(texts_in(config.args)):
        return LoadedModel(tuple(members), core, "torch module", files)
    digest = digest_of(core, digest_of_files(code.further - code.beside), settings_digests)
    parts = {"weights and own code": core}
    return LoadedModel(tuple(members), digest, "torch module", files, digest_parts=parts)


class _Builder:
    """Calls a factory, and checks that every worker would get the same net from it."""

    def __init__(self, factory: Callable[..., Any], config: ModelConfig) -> None:
        self._factory = factory
        self._args, self._workdir = config.args, config.workdir
        self._subject = f"model.factory: {config.factory}"
        self._settings = SettingsFiles(config.args, config.workdir)

    def settings_files(self) -> SettingsFiles:
        """Return the files in `args` that the nets were built from."""
        if self._settings.created_any:  # such as a cache, which workers will read
            self._settings = SettingsFiles(self._args, self._workdir)
            self._build()
        return self._settings

    def trained(self, weights: dict[str, str], strict: bool) -> list[torch.nn.Module]:
        """Build one net for each checkpoint. `weights` maps config keys to paths."""
        members: list[torch.nn.Module] = []
        for key, path in weights.items():
            member = self._build()
            if not members:
                self._refuse_random_buffers(member)
            elif _tensor_ids(member) & _tensor_ids(members[0]):
                # A factory that caches its layers: every member would get the last weights.
                member = copy.deepcopy(member)
            load_weights(member, path, key, None if strict else self._constant_keys(member))
            refuse_non_finite(member, f"{key}: {path}")
            members.append(member)
        return members

    def self_contained(self) -> torch.nn.Module:
        """Build a net that has no checkpoint, so that the factory must set its weights."""
        member = self._build()
        refuse_lazy(member, self._subject, "Give its checkpoint as `model.weights`.")
        refuse_non_finite(member, self._subject)
        if digest_of_state(member) != digest_of_state(self._build()):
            raise ModelError(
                f"{self._subject} returns other parameters on a second call, so it is untrained "
                "and each worker would predict with another net.\n"
                "Give its checkpoint as `model.weights`, or load the weights inside the factory."
            )
        return member

    def _constant_keys(self, member: torch.nn.Module) -> list[str]:
        """Return the state dict's keys whose values are the same on every call of the factory."""
        first, second = member.state_dict(), self._build().state_dict()
        return [
            name
            for name, value in first.items()
            if not is_lazy(value) and digest_of(value) == digest_of(second.get(name))
        ]

    def _refuse_random_buffers(self, member: torch.nn.Module) -> None:
        if not (first := unsaved_buffers(member)):
            return
        second = unsaved_buffers(self._build())
        if names := [n for n in first if digest_of(first[n]) != digest_of(second.get(n))]:
            raise ModelError(
                f"{self._subject} returns other values on a second call for {first_few(names)}, "
                "which no checkpoint holds.\nSeed them as in training, or make them persistent."
            )

    def _build(self) -> torch.nn.Module:
        if isinstance(self._factory, torch.nn.Module):
            raise ModelError(
                f"{self._subject} is a net that is already built. "
                "Name its class, or a function that builds it."
            )
        try:
            with (
                chdir(self._workdir) if self._workdir else nullcontext(),
                self._settings.watching(),
            ):
                module = self._factory(**copy.deepcopy(self._args))
        except (Exception, SystemExit) as error:
            raise ModelError(
                f"{self._subject}, called with {self._args or 'no arguments'}, failed with "
                f"{describe(error)}\nCorrect `model.args`, or the factory."
            ) from error
        if not isinstance(module, torch.nn.Module):
            raise ModelError(
                f"{self._subject} returned a {type(module).__name__}. "
                "Make it return a torch.nn.Module."
            )
        return ready_for_inference(module, self._subject)


def _tensor_ids(module: torch.nn.Module) -> set[int]:
    return set(map(id, itertools.chain(module.parameters(), module.buffers())))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Restore the caller's random state afterwards: building a net draws numbers, and may seed."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
