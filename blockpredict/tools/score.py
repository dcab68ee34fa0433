"""Scoring a job's outputs against true labels or skeletons. Nothing here writes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray
from pydantic import ValidationError

from blockpredict.config import Config, VolumeConfig
from blockpredict.config.templates import PLACEHOLDER, fill
from blockpredict.errors import BlockpredictError, RefusedError, describe
from blockpredict.jobs import migrations
from blockpredict.jobs.changes import Changes
from blockpredict.jobs.effort import CHECKING
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.outlook import ChangesOfJobs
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
from blockpredict.tools.run_length import score_skeletons
from blockpredict.tools.status import remedy
from blockpredict.tools.swc import Skeletons, read_skeletons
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
    voxels: int | None = None
    """How many were compared."""
    voi_split: float | None = None
    """For objects: the split part of the variation of information, in bits, as scikit-image defines
    it. Lower is better. 0 in the truth is left out. Each voxel with 0 in the output is an object of
    its own, so it splits and never merges."""
    voi_merge: float | None = None
    """Its merge part."""
    adapted_rand: float | None = None
    """The adapted Rand error, by the same rules."""
    unlabelled: float | None = None
    """The share of the true objects' voxels that are 0 in the output."""
    f1: dict[float, float] | None = None
    """By the least IoU of a match: 0.5, 0.75 and 0.9, as in `f1[0.5]`."""
    average_precision: dict[float, float] | None = None
    """TP / (TP + FP + FN), as in Cellpose, by the same IoUs."""
    nodes: int | None = None
    """How many nodes of the skeletons were compared."""
    erl: float | None = None
    """Expected run length (Januszewski et al. 2018). An edge counts if both ends are in one object,
    and that object has no node of another neuron."""
    max_erl: float | None = None
    """That of perfect objects."""
    units: str | None = None
    """Those of the two run lengths."""
    merges: int | None = None
    """The neurons in each object, beyond the first."""
    splits: int | None = None
    """The objects on each tree, beyond the first."""
    dice: float | None = None
    """For probabilities: of those above 0.5, against the voxels where the truth is not 0. For
    `argmax`: the mean over the classes other than 0."""
    best_dice: float | None = None
    """The same above `best_threshold`, the best of 0.01, 0.02, ... 0.99."""
    best_threshold: float | None = None
    channel: int | None = None
    """The best channel, which these figures are of, if the truth has only one. If it has as many as
    the output, they are the mean."""
    parts: tuple[dict[str, Any], ...] = ()
    """The figures of each channel or class."""
    warnings: tuple[str, ...] = ()

    @property
    def badness(self) -> tuple[bool, float]:
        """Sorts objects before other outputs, and within each kind the best first."""
        if self.erl is not None:
            return False, -self.erl
        if self.voi_split is not None and self.voi_merge is not None:
            return False, self.voi_split + self.voi_merge
        return True, -(self.best_dice or self.dice or 0)


class JobScore(Score):
    """The score of a job's first output that has one, with those of all that do."""

    values: dict[str, Any]
    """The values of the `for_each` names that the job uses, and its `step`."""
    outputs: tuple[Score, ...]
    """The `Score` of each. `score --json` has this list too."""


class Scored(NamedTuple):
    """A job with each output's score, or why it has none. At least one has."""

    job: Job
    outputs: Sequence[Score | RefusedError]

    @property
    def first(self) -> Score:
        return next(each for each in self.outputs if isinstance(each, Score))


@dataclass(frozen=True)
class Reference:
    """What jobs are scored against. Its paths may hold names of `for_each`."""

    truth: Mapping[str, Any] | None = None  # the keys of a volume
    skeletons: str | None = None
    skeleton_units: str | None = None

    def __post_init__(self) -> None:
        if not (self.truth or self.skeletons):
            raise RefusedError("There is nothing to compare with. Give --truth or --skeletons.")

    def truth_of(self, job: Job) -> VolumeConfig | None:
        if not self.truth:
            return None
        path = self.truth.get("path")
        path = _filled(path, "--truth", job) if isinstance(path, str) else path
        try:
            return VolumeConfig.model_validate({**self.truth, "path": path})
        except ValidationError as error:
            first = error.errors()[0]
            name = next(iter(first["loc"]), "path")
            where = f"--truth {path!r}" if name == "path" else f"--truth-set {name}"
            raise RefusedError(f"{where}: {first['msg']}.") from error


def _filled(path: str, option: str, job: Job) -> str:
    if not job.combinations:
        return path
    # A later step need not use a name that chose its input.
    first = job.combinations[0]
    known = {n: v for n, v in first.items() if all(row[n] == v for row in job.combinations)}
    for match in PLACEHOLDER.finditer(path):
        if match[1] not in known:
            raise RefusedError(
                f"{option} has {match[0]}, but the job {job.name} has no such name. "
                f"Its names are: {', '.join(known)}."
            )
    return str(fill(path, known))


def score_jobs(
    jobs: Jobs, reference: Reference, report: Callable[[str], None] = lambda _: None
) -> tuple[list[Scored], list[tuple[Job, BlockpredictError | None]]]:
    """Score the jobs that no other selected job reads, best first. Also return each one's error."""
    search, selected = ChangesOfJobs(jobs, CHECKING, report), set(jobs.selected)
    read, path = functools.lru_cache(1)(read_skeletons), reference.skeletons
    scored, errors = list[Scored](), list[tuple[Job, BlockpredictError | None]]()
    for job in jobs.selected:
        if any(each in selected and job not in each.only_measures for each in job.readers):
            continue
        truth = reference.truth_of(job)
        skeletons = read(_filled(path, "--skeletons", job)) if path else None
        try:
            changes = _complete(job.config, search.of(job))
            scores = _score_job(job.config, changes, truth, skeletons, reference.skeleton_units)
            scored.append(Scored(job, scores))
            errors.append((job, None))
        except BlockpredictError as error:
            errors.append((job, error))
    return sorted(scored, key=lambda each: each.first.badness), errors


def _complete(config: Config, changes: Changes | None) -> Changes:
    """Refuse a job that is stale or incomplete."""
    path = config.output[0].path
    if changes and changes.found:
        state = "stale" if changes.is_stale else "not complete"
        causes = "".join(f"  {change.cause}\n" for change in changes.found)
        raise RefusedError(f"{path} is {state}:\n{causes}{remedy(changes.found)}")
    if not (changes and changes.is_complete):
        raise RefusedError(f"{path} is not complete. Use `run` first.")
    return changes


def _score_job(
    config: Config,
    changes: Changes,
    setting: VolumeConfig | None,
    skeletons: Skeletons | None,
    units: str | None,
) -> list[Score | RefusedError]:
    """Return each output's score, or why it has none. Refuses if none has one."""
    plan = changes.plan
    if setting and plan.time_count > 1:
        if setting.time is not None:
            raise RefusedError("A time-lapse is scored at every time point. Remove --truth.time.")
        setting = setting.model_copy(update={"time": 0})
    truth, scores = None, list[Score | RefusedError]()
    with contextlib.ExitStack() as held:
        sources = held.enter_context(contextlib.closing(sources_of(config)))
        if setting:
            volume = held.enter_context(open_volume(setting, "--truth"))
            inputs = sources.inputs if migrations.keeps_its_placement(plan) else plan.inputs
            truth = Truth(as_labels(volume), plan, inputs[0].info.as_given)
        mask = sources.mask_on(plan)
        for output in plan.outputs:
            try:
                fields = _Scorer(plan, output, truth, mask).fields() if truth else {}
                warnings = [*fields.pop("warnings", ()), *changes.unchecked]
                if skeletons:
                    read = functools.partial(_read, open_to_read(plan, output))
                    fields |= score_skeletons(skeletons, units, plan, output, read, mask)
                    warnings += fields.pop("warnings")
                scores.append(Score(path=output.path, warnings=tuple(warnings), **fields))
            except RefusedError as error:
                scores.append(error)
    if not any(isinstance(each, Score) for each in scores):
        raise RefusedError("\n".join(map(str, scores)))
    return scores


def _read(array: Readable, roi: Roi) -> NDArray[Any]:
    try:
        return array.read(roi)
    except ValueError as error:
        raise RefusedError(
            f"{array.output.path} can't be read: {describe(error)}\n"
            "Use `verify --all --repair`, then `run`."
        ) from error


class _Scorer:
    """Compares one output with the truth, where they overlap inside the mask."""

    def __init__(self, plan: Plan, output: OutputPlan, truth: Truth, mask: Mask | None) -> None:
        self._plan, self._output, self._truth, self._mask = plan, output, truth, mask
        self._voxels, self._channels = 0, truth.volume.info.channels

    def fields(self) -> dict[str, Any]:
        own = 1 if self._output.is_labels else len(self._output.channels)
        if self._channels not in (1, own):
            raise RefusedError(
                f"The truth has {self._channels} channels, and {self._output.path} has {own}. "
                "Give a truth with one channel, or with as many as the output."
            )
        fields = self._of_labels() if self._output.is_labels else self._of_probabilities()
        return fields | {"voxels": self._voxels}

    def _of_labels(self) -> dict[str, Any]:
        are_objects = self._output.values == "objects"
        images = [Overlaps() for _ in range(self._plan.time_count if are_objects else 1)]
        for time, counted in self._each_piece(lambda true, own: Overlaps.count(true[0], own[0])):
            images[time * are_objects].add(counted)
        overlaps = Overlaps.apart(images) if are_objects else images[0]
        labels = overlaps.true_labels()
        self._refuse_empty(len(labels))
        if are_objects:
            names = "voi_split", "voi_merge", "adapted_rand", "f1", "average_precision"
            fields = dict(zip(names, (*overlaps.object_errors(), *overlaps.matches()), strict=True))
            hint = "The truth has one label, as a mask does. Scores of objects need an id for each."
            is_mask = all(len(each.true_labels()) <= 1 for each in images)
            return {**fields, "unlabelled": overlaps.unlabelled(), "warnings": (hint,) * is_mask}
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
        counts = sum(each for _, each in self._each_piece(self._threshold_counts))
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
    ) -> Iterator[tuple[int, Counted]]:
        """Yield each piece's time, and `count` of its true and stored channels by voxels."""
        plan, overlap = self._plan, self._truth.overlap
        side = Coordinate(grown(self._output.chunks, plan.shape, _PIECE_VOXELS))
        covered, threads = overlap.snap_to_grid(side), min(usable_cores(), _MOST_THREADS)

        def compare(array: Readable, time: int, corner: tuple[int, ...]) -> tuple[int, Counted]:
            roi = Roi(corner, side).intersect(overlap)
            true = self._truth.read(roi, time).reshape(-1, roi.size)
            stored = _read(array, roi).reshape(-1, roi.size)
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
                        yield time, counted


def _dice(curve: NDArray[np.float64]) -> dict[str, float]:
    # Of equally good thresholds, the one nearest to 0.5.
    best = np.lexsort((abs(THRESHOLDS - 0.5), -curve))[0]
    at_half = float(curve[THRESHOLDS.searchsorted(0.5)])
    return {
        "dice": at_half,
        "best_dice": float(curve[best]),
        "best_threshold": float(THRESHOLDS[best]),
    }
