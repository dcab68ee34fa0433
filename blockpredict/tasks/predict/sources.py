"""A prediction's inputs as its model takes them, and the model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from blockpredict.errors import RefusedError, StopRunError
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.models.trained_input import trained_diameter, trained_input
from blockpredict.volumes.conditioned import as_trained
from blockpredict.volumes.resampled import at_model_voxel_size
from blockpredict.volumes.rescaled import at_diameter
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

if TYPE_CHECKING:
    from blockpredict.models.loaded import LoadedModel

_NOT_FOR_LOADING = {"activation", "precision", "compile", "overlap", "sweep"}
_MOST_KEPT_MODELS = 4


class PredictSources(Sources):
    """Jobs that are planned one after another load each distinct model once."""

    def _as_fed(self, inputs: Sequence[Volume]) -> Sequence[Volume]:
        if trained := trained_input(self.config.model):
            return as_trained(inputs, self.config, trained)
        if self.config.model.diameter and (diameter := trained_diameter(self.config.model)):
            return at_diameter(inputs, self.config.model, diameter)
        return at_model_voxel_size(inputs, self.config)

    @property
    def model(self) -> "LoadedModel":
        """The model on the CPU, for planning. Other jobs may share it."""
        models = self._models
        found = models.pop(self._key, None)
        while len(models) >= _MOST_KEPT_MODELS:
            del models[next(iter(models))]
        try:
            found = found or self._load("cpu")
        except RefusedError as error:
            found = error
        models[self._key] = found
        if isinstance(found, RefusedError):
            raise found.with_traceback(None)
        return found

    def model_for(self, device: str, planned: ModelInfo) -> "LoadedModel":
        """Hand the planned model over to the engine, which changes it."""
        model = self._models.pop(self._key, None)
        # Some formats must be loaded again for a GPU.
        if (
            not model
            or isinstance(model, RefusedError)
            or (device != "cpu" and self.config.model.file)
        ):
            del model  # first, to make room
            model = self._load(device)
        if model.digest != (digest := planned.digest):
            raise StopRunError(
                f"The model's weights or source changed after the run was planned (hash {digest}, "
                f"now {model.digest}). Restore them, and give the run a copy of the checkpoint "
                "that training does not rewrite."
            )
        return model.as_planned(planned)

    def _load(self, device: str) -> "LoadedModel":
        from blockpredict.models.axis_order import with_axes
        from blockpredict.models.fixed_norms import with_fixed_norms
        from blockpredict.models.loaders import load_model
        from blockpredict.models.loaders.in_memory import wrap_module

        if "module" in self.kept:  # the Python API's
            model = wrap_module(self.kept["module"])
        else:
            model = load_model(self.config.model, device)
        if self.config.model.axes:
            model = with_axes(model, self.config.model.axes)
        if self.config.model.statistics == "fixed":
            model = with_fixed_norms(model)
        # They outlast a model that the engine has taken, so that later jobs need no second trace.
        findings = self.kept.setdefault("findings", {})
        return replace(model, findings=findings.setdefault((self._key, model.digest), {}))

    @property
    def _models(self) -> "dict[str, LoadedModel | RefusedError]":
        """The last few models that were loaded, or why they could not be."""
        models: dict[str, LoadedModel | RefusedError] = self.kept.setdefault("models", {})
        return models

    @property
    def _key(self) -> str:
        return self.config.model.model_dump_json(exclude=_NOT_FOR_LOADING)
