"""Looking at a model and an input, and choosing the keys with which they run."""

import copy
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.config.loading import ConfigText
from blockpredict.config.quantities import format_list
from blockpredict.errors import RefusedError
from blockpredict.geometry.blocks import triple
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.jobs.planner import Planner
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.trained_input import trained_input
from blockpredict.plans import Plan
from blockpredict.tasks.panels import span
from blockpredict.tasks.sampling import region_around
from blockpredict.tasks.task import sources_of, task_named
from blockpredict.tools.init.draft import MARK, Draft
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.value_sample import read_for_statistics

_INPUT_SAMPLE, _OUTPUT_SAMPLE = (16, 256, 256), (4, 64, 64)  # in the middle
_MOST_CHANNELS_TRIED = 4
_LARGEST_USUAL_VALUE = 10  # floats beyond it can't have been normalised
_RAW_NAME = re.compile(r"(^|[/_-])(raw|em|img|images?|data)($|[/_-])", re.IGNORECASE)
_QUESTIONS = {
    "input.axes": "the file does not name its axes. Give them in the stored order, of t (time), "
    "c (channel), z, y and x.",
    "input.voxel_size": "the file has no voxel size, and the net needs one to resample it. This "
    "is the net's own.",
    "model.input_shape": "this net's result depends on the size of its input. Give the shape that "
    "it was trained on.",
    "output.select": "the net returns several results: {}. Make `output` a list to store more.",
}


class Guesser:
    """Completes a draft by planning it and predicting a sample. Nothing is written."""

    def __init__(self, draft: Draft, path: Path) -> None:
        self.draft, self._path = draft, path
        self._kept: dict[str, Any] = {}  # so that the model is loaded once
        self.info, self._sample = self._look_at_input()
        self.model: LoadedModel = self._sources().model

    def complete(self) -> None:
        recipe = self.model.recipe
        self._voxel_size()
        self._normalize()
        if recipe.labels_diameter and not self.draft.has("model.voxel_size"):
            question = "how many pixels across a usual cell of yours is. This is as in training."
            self.draft.guess("model.diameter", round(recipe.labels_diameter, 1), question)
        plan = self._plan_with_channels(self.info.channels)
        if recipe.flips:
            self.draft.suggest(
                "model.flips", [], "It averages mirror images. Without, it is faster:"
            )
        if recipe.classes:
            self.draft.suggest("output.argmax", False, "It holds labels. For probabilities:")
        elif not recipe.diameter:
            self._activation(plan)

    def _config(self) -> Config:
        """Return the draft's job at one time point, since planning would measure each."""
        data = copy.deepcopy(self.draft.sections)
        if data["input"].get("time") in (None, "all"):
            data["input"]["time"] = 0
        return ConfigText(data, {}, path=self._path).validate()

    def _sources(self) -> Any:
        return sources_of(self._config(), self._kept)

    def _look_at_input(self) -> tuple[VolumeInfo, NDArray[np.float64]]:
        """Return what the input is, and a sample of its values."""
        try:
            volume = open_volume(self._config().input[0], "input")
        except RefusedError as error:
            self._follow(error, "input.path", "input.axes")
            return self._look_at_input()
        with volume:
            info, shape = volume.info, np.minimum(_INPUT_SAMPLE, volume.info.shape)
            values = read_for_statistics(volume, Roi((info.shape - shape) // 2, shape))
        if volume.time_count > 1:
            question = f"it has {volume.time_count} time points. Give `all`, one, or a list."
            self.draft.guess("input.time", "all", question)
        channels = f", with {info.channels} channels" * (info.channels > 1)
        self.draft.comments["input"] = (
            f"{format_list(info.shape[-info.ndim :])} voxels of {info.dtype}{channels}."
        )
        return info, np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)

    def _follow(self, error: RefusedError, *keys: str) -> None:
        """Take a choice that a refusal offers for one of these keys, or raise it."""
        cause: BaseException | None = error
        while cause and not getattr(cause, "choices", None):
            cause = cause.__cause__
        if not isinstance(cause, RefusedError):
            raise error
        ((key, values),) = cause.choices.items()
        if key not in keys:
            raise error
        listed = ", ".join(map(str, values[:12])) + ", ..." * (len(values) > 12)
        if key == "input.path":  # the arrays in a container
            likely = values if len(values) == 1 else list(filter(_RAW_NAME.search, values))
            if not likely or not isinstance(self.draft.sections["input"]["path"], str):
                raise error
            # The shortest is the finest level of a pyramid, and not the mask of the raw data.
            self.draft.sections["input"]["path"] += f"/{min(sorted(likely), key=len)}"
            if len(values) > 1:
                self.draft.comments[key] = f"{MARK}: which array. There are: {listed}."
        elif self.draft.has(key):
            raise error
        else:
            self.draft.guess(key, values[0], _QUESTIONS[key].format(listed))

    def _normalize(self) -> None:
        model, dtype = self.model, np.dtype(self.info.dtype)
        if model.normalizes or model.recipe.normalize or trained_input(self._config().model):
            self.draft.comments["input"] += f" The {model.kind} normalises it in its own way."
            return
        guess: Any = {"percentiles": [1, 99.8]}  # 16 bits are seldom all used
        if dtype == np.uint8:
            guess = {"from": [0, 255], "to": [0, 1]}
        elif dtype.kind in "fb" and np.abs(self._sample).max() <= _LARGEST_USUAL_VALUE:
            guess = "none"
        question = (
            "this must be as in training, or the result is silently wrong. A sample of the input "
            f"runs from {span(self._sample)}. Other forms are zscore, {{mean: 128, std: 33}} and "
            "{from: [0, 255], to: [-1, 1]}."
        )
        self.draft.guess("input.normalize", guess, question)

    def _voxel_size(self) -> None:
        info = self.info
        if info.origins["voxel_size"] == "default" or info.size_doubt:
            effect = "It places the output, and gives objects their size."
            doubt = info.size_doubt or "has no voxel size"
            sides = [int(n) if n.is_integer() else n for n in info.voxel_size[-info.ndim :]]
            self.draft.suggest("input.voxel_size", sides, f"{MARK}: the file {doubt}. {effect}")
            self.draft.suggest("input.units", info.units or "um")
        else:
            size = f"{format_list(info.voxel_size[-info.ndim :])} {info.units or ''}".strip()
            self.draft.comments["input"] += f" The voxel size is {size}."

    def _plan_with_channels(self, count: int) -> Plan:
        """Plan with all of the input's channels, or else with as many as the net takes."""
        try:
            plan = self._plan()
        except RefusedError:
            if count == 1 or self.draft.has("input.channels"):
                raise
            before = self.draft
            for fewer in range(min(count - 1, _MOST_CHANNELS_TRIED), 0, -1):
                self.draft = copy.deepcopy(before)
                question = f"the net takes {fewer} of the {count} channels. They count from 0."
                self.draft.guess("input.channels", list(range(fewer)), question)
                try:
                    return self._plan()
                except RefusedError:
                    continue
            raise
        if count > 1:
            question = "the channels, in the order that the net takes them. They count from 0."
            self.draft.guess("input.channels", list(range(count)), question)
        return plan

    def _plan(self) -> Plan:
        try:
            with closing(self._sources()) as sources:
                return Planner(sources, lambda _: None).decide().plan
        except RefusedError as error:
            # Not the input's path or axes: it is open by now, so those would be a mask's.
            self._follow(error, "input.voxel_size", "model.input_shape", "output.select")
            return self._plan()

    def _activation(self, plan: Plan) -> None:
        """Leave the values as the net returns them, and say what they look like."""
        with closing(self._sources()) as sources:
            middle = triple([length // 2 for length in plan.shape])
            with task_named(plan.task).computing(plan, sources, 0) as compute:
                (values,) = compute(region_around(plan, middle, _OUTPUT_SAMPLE))
        if values.dtype.kind != "f":  # the user has chosen classes or a range
            return
        if values.min() >= 0 and values.max() <= 1:
            comment = "A sample of the result lies within 0 to 1. For a quarter of the space:"
            self.draft.suggest("output.dtype", "uint8", comment)
        elif not self.draft.has("output.activation"):
            several = ", or `softmax` if the channels are classes" * (len(values) > 1)
            question = (
                f"a sample of the result runs from {span(values)}. If those are logits, `sigmoid` "
                f"makes them probabilities{several}."
            )
            self.draft.guess("model.activation", "none", question)
