"""What a job can do with its inputs. `tables.TASKS` has a task for each kind of job."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict import tables
from blockpredict.config import Config, ModelConfig
from blockpredict.geometry.blocks import Flags, Triple, triple
from blockpredict.outputs.existing import Existing
from blockpredict.outputs.lifecycle import set_complete
from blockpredict.outputs.store import store_of
from blockpredict.plans import Plan
from blockpredict.stages.blank_blocks import BlankBlocks
from blockpredict.stages.downsample import Downsample
from blockpredict.stages.exporter import exporters_of
from blockpredict.stages.extra import extras_of
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import Stage
from blockpredict.tasks.measuring import Measuring
from blockpredict.tasks.panels import Cuts, TaskPreview
from blockpredict.tasks.statistics import statistics_stages
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.stored import StoredArray

OwnPlan = TypeVar("OwnPlan", bound=Plan)
OwnSources = TypeVar("OwnSources", bound=Sources)


@dataclass(frozen=True)
class TaskSummary:
    """What a task adds to the summary of a plan."""

    fields: Mapping[str, Any] = field(default_factory=dict)  # of `plan --json`
    output_fields: Sequence[Mapping[str, Any]] = ()  # the same for each output
    rows: Sequence[tuple[str, str]] = ()  # the labels and texts that `plan` prints
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Reach:
    """What of its inputs an output voxel depends on. Lengths are in voxels of the first input."""

    context: Triple  # the most on either side of the voxels under it
    period: Triple = (1, 1, 1)  # an input that is cut at a multiple of it gives the same voxels
    is_global: bool = False  # True: it also depends on the inputs as a whole


class Task(ABC, Generic[OwnPlan, OwnSources]):
    """Plans a job, and says which stages make the finest level of its outputs."""

    plan_type: type[OwnPlan]
    sources_type: type[OwnSources]
    measuring: type[Measuring[Any, Any]] = Measuring
    is_local = False  # True: a mask changes none of the output voxels inside it
    recheck_source = "the input"  # what `verify` says that its sample is compared with
    can_tune = False

    @abstractmethod
    def plan(
        self,
        config: Config,
        sources: OwnSources,
        adopted: Sequence[Existing | None],
        started: OwnPlan | None,
    ) -> OwnPlan:
        """Make a plan for a config. Nothing is written.

        `adopted` has, for each output, the existing array whose format and chunks it must follow.
        With `started`, the plan is for resuming that run, and keeps its geometry.
        """

    @abstractmethod
    def stages(self, plan: OwnPlan) -> list[Stage[Plan]]:
        """Return its stages, each after those that it needs. `s0` is an `OutputStage`."""

    def review(
        self, plan: OwnPlan, sources: OwnSources, outside: Flags, will_run: bool
    ) -> Iterator[str]:
        """Yield notes on a job that has blocks left, or refuse it. `outside` is of the mask."""
        return iter(())

    def summary(self, plan: OwnPlan) -> TaskSummary:
        return TaskSummary()

    def warnings(self, plan: OwnPlan) -> Iterator[str]:
        """Yield what is likely a mistake. It must be quick, as `run` asks for each of its jobs."""
        return iter(())

    def findings(self, plan: OwnPlan) -> Iterator[str]:
        """Yield what workers have found wrong with the stored result. It must be as quick."""
        return iter(())

    def needed_input(self, plan: OwnPlan, roi: Roi) -> Roi:
        """Return the part of the first input that is enough for a job with this ROI.

        Both count from that input's corner. By default, a job reads nothing outside its ROI.
        """
        return roi

    def reach(self, plan: OwnPlan, sources: OwnSources) -> Reach:
        """Say what the earlier steps of a chain must make, around a voxel of this job's mask."""
        context = [0, 0, 0]
        # From both corners, as a stage's region may end with the volume.
        corners = [Roi(c, (1, 1, 1)) for c in ((0, 0, 0), Coordinate(plan.shape) - 1)]
        for stage, voxel in itertools.product(self.stages(plan), corners):
            if stage.reads_input:
                seen = stage.input_region(voxel, 0) - plan.corner
                context = list(map(max, context, voxel.begin - seen.begin, seen.end - voxel.end))
        return Reach(triple(context))

    def preview(self, plan: OwnPlan, sources: OwnSources, cuts: Cuts) -> TaskPreview:
        """Compute a few sections in this process. Their inputs are drawn beside the panels."""
        return TaskPreview()

    def computing(
        self, plan: OwnPlan, sources: OwnSources, time: int
    ) -> AbstractContextManager[Callable[[Roi], list[NDArray[Any]]]]:
        """If it `is_local`: open a function that computes a region of each output, as stored."""
        raise NotImplementedError

    def recheck(
        self, plan: OwnPlan, sources: OwnSources, blocks: Sequence[int], devices: Collection[str]
    ) -> Iterator[str | None]:
        """Compute stored blocks again, and yield for each how it is wrong, or None.

        Their checksums and the hashes of their inputs are right. `devices` have computed them.
        """
        return (None for _ in blocks)

    def tune(
        self, plan: OwnPlan, sources: OwnSources, outside: Flags, with_compile: bool
    ) -> Iterator[tuple[str, str]]:
        """If it `can_tune`, time its settings here. Yield each line's label, if any, and text."""
        return iter(())

    def sharing_work(self, configs: Sequence[Config]) -> Iterable[Config]:
        """Return the configs of its jobs in one run, changed so that later ones reuse work."""
        return configs

    def code_files(self, plan: OwnPlan, sources: OwnSources) -> Sequence[Path] | None:
        """Return the files of code and weights that it runs, or None if they are unknown."""
        return ()

    def model_to_preload(self, config: Config) -> ModelConfig | None:
        """Return what a local worker should load while the job is planned."""
        return None


@functools.cache
def task_named(name: str) -> Task[Plan, Sources]:
    task: Task[Plan, Sources] = tables.load(tables.TASKS[name])()
    return task


def sources_of(
    config: Config, kept: dict[str, Any] | None = None, expected: Mapping[str, StoredArray] = {}
) -> Sources:
    """Return a job's sources. See `Sources` for the arguments."""
    return task_named(config.task).sources_type(config, {} if kept is None else kept, expected)


def stages_of(plan: Plan) -> list[Stage[Plan]]:
    """Return all stages of a job: its task's, those of the lower levels, exports and extras."""
    task = task_named(plan.task)
    stages = [*statistics_stages(plan, task.measuring), *task.stages(plan)]
    levels = [cast(OutputStage[Plan], stage) for stage in stages if stage.name == "s0"]
    while len(levels) < len(plan.levels):
        levels.append(Downsample.of(levels[-1]))
    exports = (e.stages(levels[: e.output.levels]) for e in exporters_of(plan))
    stages += [*levels[1:], *filter(None, map(BlankBlocks.of, levels))]
    stages += [stage for each in exports for stage in each]
    for extra, setting in extras_of(plan):
        stages += extra.stages(setting, {stage.name: stage for stage in stages})
    return stages


def complete_outputs(plan: Plan) -> None:
    """Tell the readers of a job's outputs that all its stages are complete."""
    for extra, value in extras_of(plan):
        extra.complete(value, plan)
    exporters = {exporter.number: exporter for exporter in exporters_of(plan)}
    for number, (output, setting) in enumerate(zip(plan.outputs, plan.config.output, strict=True)):
        folders: dict[str, str] = {}
        for key, value in setting.extras.items():
            folders |= tables.load(tables.EXTRA_STAGES[key])().folders(value)
        (exporters.get(number) or store_of(output)).name_folders(folders)
        set_complete(output, True)


def record_of(plan: Plan) -> JobRecord:
    return JobRecord(plan, stages_of(plan))
