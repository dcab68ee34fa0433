"""Scoring a job's outputs against true labels, a piece at a time. Nothing here writes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.config import Config, VolumeConfig
from blockpredict.errors import RefusedError, describe
from blockpredict.jobs import migrations
from blockpredict.jobs.changes import Changes
from blockpredict.machine.devices import usable_cores
from blockpredict.outputs.reading import Readable, open_to_read
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.records import Record
from blockpredict.tasks.task import sources_of
from blockpredict.tools.metrics import (
    THRESHOLDS,
    Overlaps,
    dice_by_threshold,
    threshold_counts,
)
from blockpredict.tools.status import remedy
from blockpredict.tools.truth import Truth
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.mask_values import as_labels, lacks_background
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.sampling import grown

Counted = TypeVar("Counted")
_PIECE_VOXELS, _MOST_THREADS = 2**21, 8


class Score(Record):
    """How well one output agrees with the truth. Only the fields of its kind are set."""

    path: str
    voxels: int  # that were compared
    voi_split: float | None = None
    voi_merge: float | None = None
    adapted_rand: float | None = None
    dice: float | None = None
    best_dice: float | None = None
    best_threshold: float | None = None
    channel: int | None = None  # the one that these figures are of, if not the mean of all
    parts: tuple[dict[str, Any], ...] = ()  # the figures of each channel or class
    warnings: tuple[str, ...] = ()

    @property
    def badness(self) -> tuple[bool, float]:
        """Sorts objects before other outputs, and within each kind the best first."""
        if self.voi_split is not None and self.voi_merge is not None:
            return False, self.voi_split + self.voi_merge
        return True, -(self.best_dice or self.dice or 0)


def score_job(
    config: Config, changes: Changes | None, truth_config: VolumeConfig
) -> list[Score | RefusedError]:
    """Return each output's score, or why it has none. Refuses if none has one."""
    path = config.output[0].path
    if changes and changes.found:
        state = "stale" if changes.is_stale else "not complete"
        causes = "".join(f"  {change.cause}\n" for change in changes.found)
        raise RefusedError(f"{path} is {state}:\n{causes}{remedy(changes.found)}")
    if not (changes and changes.is_complete):
        raise RefusedError(f"{path} is not complete. Use `run` first.")
    plan, scores = changes.plan, list[Score | RefusedError]()
    if plan.time_count > 1:
        if truth_config.time is not None:
            raise RefusedError("A time-lapse is scored at every time point. Remove --truth.time.")
        truth_config = truth_config.model_copy(update={"time": 0})
    with (
        open_volume(truth_config, "--truth") as volume,
        contextlib.closing(sources_of(config)) as sources,
    ):
        inputs = sources.inputs if migrations.keeps_its_placement(plan) else plan.inputs
        first = inputs[0].info.as_given
        truth, mask = Truth(as_labels(volume), plan, first), sources.mask_on(plan)
        for output in plan.outputs:
            try:
                scores.append(_Scorer(plan, output, truth, mask).score(changes.unchecked))
            except RefusedError as error:
                scores.append(error)
    if not any(isinstance(each, Score) for each in scores):
        raise RefusedError("\n".join(map(str, scores)))
    return scores


class _Scorer:
    """Compares one output with the truth, where they overlap inside the mask."""

    def __init__(self, plan: Plan, output: OutputPlan, truth: Truth, mask: Mask | None) -> None:
        self._plan, self._output, self._truth, self._mask = plan, output, truth, mask
        self._voxels, self._channels = 0, truth.volume.info.channels

    def score(self, warnings: Sequence[str]) -> Score:
        own = 1 if self._output.is_labels else len(self._output.channels)
        if self._channels not in (1, own):
            raise RefusedError(
                f"The truth has {self._channels} channels, and {self._output.path} has {own}. "
                "Give a truth with one channel, or with as many as the output."
            )
        fields = self._of_labels() if self._output.is_labels else self._of_probabilities()
        fields["warnings"] = (*fields.get("warnings", ()), *warnings)
        return Score(path=self._output.path, voxels=self._voxels, **fields)

    def _of_labels(self) -> dict[str, Any]:
        overlaps = Overlaps()
        for counted in self._each_piece(lambda true, own: Overlaps.count(true[0], own[0])):
            overlaps.add(counted)
        labels = overlaps.true_labels()
        self._refuse_empty(len(labels))
        if self._output.values == "objects":
            errors = overlaps.object_errors()
            hint = "The truth has one label, as a mask does. Scores of objects need an id for each."
            fields = dict(zip(("voi_split", "voi_merge", "adapted_rand"), errors, strict=True))
            return {**fields, "warnings": (hint,) * (len(labels) == 1)}
        classes = len(self._output.channels)
        if labels.min() < 0 or labels.max() >= classes:
            raise RefusedError(
                f"{self._output.path} has the classes 0 to {classes - 1}, but the truth has labels "
                f"from {labels.min()} to {labels.max()}. Give a truth with the same classes."
            )
        dice = overlaps.dice_by_class()
        parts = [{"class": label, "dice": value} for label, value in dice.items()]
        return {"dice": np.mean(list(dice.values())), "parts": parts}

    def _of_probabilities(self) -> dict[str, Any]:
        if self._plan.neighborhood_of(self._output) and self._channels < len(self._output.channels):
            raise RefusedError(
                f"{self._output.path} holds affinities, which labels can't be compared with. "
                "Add a `segment` step, and score that."
            )
        if lacks_background(self._truth.volume):
            raise RefusedError(
                "The truth has several values and no 0, so all of it would count as true. "
                "Give --truth labels whose background is 0."
            )
        counts = sum(self._each_piece(self._threshold_counts))
        assert isinstance(counts, np.ndarray)
        self._refuse_empty(counts[:, 1].sum())
        curves = np.array([dice_by_threshold(each) for each in counts])
        parts = [{"channel": channel, **_dice(curve)} for channel, curve in enumerate(curves)]
        if self._channels == len(curves):
            return {**_dice(curves.mean(0)), "parts": parts if len(parts) > 1 else ()}
        return {**parts[curves.max(1).argmax()], "parts": parts}

    def _threshold_counts(self, true: NDArray[Any], stored: NDArray[Any]) -> NDArray[np.int64]:
        values = stored.astype(np.float64)
        if ends := self._output.range:
            values = values * (ends[1] - ends[0]) / np.iinfo(stored.dtype).max + ends[0]
        if not ((values >= -0.01) & (values <= 1.01)).all():
            raise RefusedError(
                f"{self._output.path} has values outside 0 to 1, so it holds no probabilities. "
                "Predict with `activation: sigmoid` or `softmax`."
            )
        return np.array(list(map(threshold_counts, np.broadcast_to(true, values.shape), values)))

    def _refuse_empty(self, found: int) -> None:
        if not found:
            raise RefusedError(
                f"The truth is 0 wherever it overlaps {self._output.path}. Check --truth."
            )

    def _each_piece(
        self, count: Callable[[NDArray[Any], NDArray[Any]], Counted]
    ) -> Iterator[Counted]:
        """Yield `count` of the true and the stored values of each piece, as channels by voxels."""
        plan, overlap = self._plan, self._truth.overlap
        side = Coordinate(grown(self._output.chunks, plan.shape, _PIECE_VOXELS))
        covered, threads = overlap.snap_to_grid(side), min(usable_cores(), _MOST_THREADS)

        def compare(array: Readable, time: int, corner: tuple[int, ...]) -> tuple[int, Counted]:
            roi = Roi(corner, side).intersect(overlap)
            true = self._truth.read(roi, time).reshape(-1, roi.size)
            try:
                stored = array.read(roi).reshape(-1, roi.size)
            except ValueError as error:
                raise RefusedError(
                    f"{self._output.path} can't be read: {describe(error)}\n"
                    "Use `verify --all --repair`, then `run`."
                ) from error
            inside = self._mask.read(roi + plan.corner).ravel() if self._mask else slice(None)
            true = true[:, inside]
            return true.shape[1], count(true, stored[:, inside])

        with ThreadPoolExecutor(threads) as pool:
            for time in range(plan.time_count):
                array = open_to_read(plan, self._output, 0, time)
                corners = itertools.product(*map(range, covered.begin, covered.end, side))
                while batch := list(itertools.islice(corners, 8 * threads)):
                    for voxels, counted in pool.map(
                        compare, itertools.repeat(array), itertools.repeat(time), batch
                    ):
                        self._voxels += voxels
                        yield counted


def _dice(curve: NDArray[np.float64]) -> dict[str, float]:
    # Of equally good thresholds, the one nearest to 0.5.
    best = np.lexsort((abs(THRESHOLDS - 0.5), -curve))[0]
    at_half = float(curve[THRESHOLDS.searchsorted(0.5)])
    return {
        "dice": at_half,
        "best_dice": float(curve[best]),
        "best_threshold": float(THRESHOLDS[best]),
    }
