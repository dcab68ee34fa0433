"""The sources of jobs that are planned together, so that each distinct model is loaded once."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from blockpredict.config import Config, ModelConfig
from blockpredict.errors import RefusedError, StopRunError
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.stored import StoredArray

if TYPE_CHECKING:
    from blockpredict.models.loaded import LoadedModel


_NOT_FOR_LOADING = {"activation", "precision", "compile", "overlap", "sweep"}


class ModelCache:
    """Keeps the last few models that were loaded for planning, or why they could not be."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._models: dict[str, LoadedModel | RefusedError] = {}

    def load(self, config: ModelConfig) -> "LoadedModel":
        from blockpredict.models.loaders import load_model  # torch takes seconds to import

        key = config.model_dump_json(exclude=_NOT_FOR_LOADING)
        found = self._models.pop(key, None)
        while len(self._models) >= self._size:
            del self._models[next(iter(self._models))]
        try:
            found = found or load_model(config)
        except RefusedError as error:
            found = error
        self._models[key] = found
        if isinstance(found, RefusedError):
            raise found.with_traceback(None)
        return found


class SharedSources(Sources):
    """Sources whose model comes from a cache. The engine changes a model, so it gets its own."""

    def __init__(
        self, config: Config, models: ModelCache, expected: Mapping[str, StoredArray]
    ) -> None:
        super().__init__(config, expected=expected)
        self._models = models

    @cached_property
    def model(self) -> "LoadedModel":
        return self._models.load(self._config.model)

    def model_for(self, device: str) -> "LoadedModel":
        own = Sources(self._config, device).model
        if own.digest != self.model.digest:
            raise StopRunError(
                "The model's weights or source changed after the run was planned. Restore them, "
                "and give the run a copy of the checkpoint that training does not rewrite."
            )
        return own
