"""Running and planning the jobs of an experiment, with each model loaded once."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from blockpredict.config import Config
from blockpredict.errors import BlockpredictError, IncompleteError, RefusedError
from blockpredict.jobs.chain import ChainRois
from blockpredict.jobs.completion_cache import settings_stamp, valid_receipt, write_receipt
from blockpredict.jobs.expanding import Entry, Experiment
from blockpredict.jobs.planner import Decision, Planner
from blockpredict.jobs.plates import describe_plate
from blockpredict.jobs.preparing import storage_faults
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.outputs.expected import expected_arrays
from blockpredict.runfolder.folder import RunFolder
from blockpredict.scheduler.job import ActiveJob, Job
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.progress import Progress
from blockpredict.scheduler.scheduler import Scheduler
from blockpredict.scheduler.shared_sources import ModelCache, SharedSources
from blockpredict.stages.marks import Marks
from blockpredict.stages.output_stage import OutputStage
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.stored import StoredArray

_MOST_NAMED = 10


class Workbench:
    """What the jobs of an experiment share while they are planned: models, and their ROIs."""

    def __init__(self, experiment: Experiment) -> None:
        self._models = ModelCache(size=experiment.steps + 1)
        self.reads = experiment.reads
        self.config_of = ChainRois(self.sources).config_of

    def sources(self, config: Config, expected: Mapping[str, StoredArray] = {}) -> Sources:
        return SharedSources(config, self._models, expected)


class EntryJob(Job):
    """A job of an experiment. It keeps no plan once it has ended, since there may be many."""

    keeps_finished = True

    def __init__(self, entry: Entry, bench: Workbench, after: Sequence[Job], redo: Redo) -> None:
        # The region is in the first step's first input. Jobs that read its output follow unasked.
        first = (entry.first_step or entry.config).input[0]
        redo = replace(redo, path=first.location)
        super().__init__(entry.config, bench.sources(entry.config), after, redo)
        self.entry, self._bench, self.other_reads = entry, bench, bench.reads
        self._settings: str | None = None

    def get_ready(self) -> None:
        self.config = self._bench.config_of(self.entry)
        self.sources = self._bench.sources(self.config)
        # Before planning reads the volumes, so that a later edit can't get into the receipt.
        digest = "" if self.config.segment else self.sources.model.digest
        self._settings = settings_stamp(self.config, digest)
        receipt = valid_receipt(self.config)
        if receipt and receipt.settings == self._settings and not self.redo:
            total = sum(blocks for _, blocks, _, _ in receipt.stages)
            masked = sum(masked for _, _, masked, _ in receipt.stages)
            clipped = (0,) * len(self.config.output)
            self.progress = Progress(
                total=total, done=total - masked, masked=masked, clipped=clipped
            )

    def complete(self, active: ActiveJob, progress: Progress) -> None:
        self.progress = progress
        if self._settings:
            stages = [
                (
                    s.name,
                    s.count,
                    int(active.marks.masked(s.number).sum()),
                    isinstance(s, OutputStage),
                )
                for s in active.marks.stages
            ]
            write_receipt(self.config, self._settings, stages)


def run_experiment(
    experiment: Experiment, observer: Observer, serial: bool, overwrite: bool, redo: Redo = NO_REDO
) -> list[EntryJob]:
    """Run every job that can be run. Pass the result to `raise_for_failures`."""
    bench, jobs = Workbench(experiment), dict[Entry, EntryJob]()
    for entry in experiment.entries:
        after = [jobs[source] for source in entry.sources if source in jobs]
        jobs[entry] = EntryJob(entry, bench, after, redo)
    try:
        Scheduler(list(jobs.values()), experiment.home, observer, serial, overwrite).run()
    finally:
        written = {
            output.path for job in jobs.values() if job.progress for output in job.config.output
        }
        with storage_faults():
            for path, plate in experiment.plates.items():
                if any(f"{path}/{well}/{field}" in written for well, field in plate.fields()):
                    describe_plate(path, plate)
    return list(jobs.values())


@dataclass(frozen=True)
class Planned:
    """What `run` would do with one job, or why it would be refused."""

    entry: Entry
    decision: Decision | None = None
    error: BlockpredictError | None = None


def plan_experiment(
    experiment: Experiment, overwrite: bool, report: Callable[[str], None] = lambda _: None
) -> Iterator[Planned]:
    """Plan each job, from the outputs of earlier ones as they will be. It writes nothing."""
    bench, refused = Workbench(experiment), set[Entry]()
    expected: dict[str, StoredArray] = {}
    for entry in experiment.entries:
        try:
            if blocked := refused.intersection(entry.sources):
                raise RefusedError(
                    f"It reads the output of {blocked.pop().name}, which is refused."
                )
            config = bench.config_of(entry)
            with contextlib.closing(bench.sources(config, expected)) as sources:
                planner = Planner(config, sources, report)
                decision = planner.decide(overwrite, keep_finished=True, others=bench.reads)
        except BlockpredictError as error:
            refused.add(entry)
            yield Planned(entry, error=error)
            continue
        if entry.readers and not _is_finished(decision):
            expected |= expected_arrays(decision.plan)
        yield Planned(entry, decision)


def raise_for_failures(errors: Sequence[tuple[Entry, BlockpredictError | None]]) -> None:
    """Name the jobs that failed. It is a refusal if none of the jobs could start."""
    failed = [(entry, error) for entry, error in errors if error]
    if not failed:
        return
    lines = [f"{len(failed):,} of {len(errors):,} job(s) failed or were refused:"]
    for entry, error in failed[:_MOST_NAMED]:
        lines.append(f"  {entry.name}: " + str(error).replace("\n", "\n    "))
    if rest := [entry.name for entry, _ in failed[_MOST_NAMED:]]:
        more = ", ..." if len(rest) > 10 * _MOST_NAMED else ""
        lines.append(f"  and {'; '.join(rest[: 10 * _MOST_NAMED])}{more}. See each with --only.")
    selected = {entry for entry, _ in errors}
    none_started = all(
        isinstance(error, RefusedError) or (error and selected.intersection(entry.sources))
        for entry, error in errors
    )
    raise (RefusedError if none_started else IncompleteError)("\n".join(lines))


def _is_finished(decision: Decision) -> bool:
    marks = Marks(RunFolder(decision.plan.config.run_folder), decision.plan)
    return (
        decision.resumes
        and decision.stored.is_finished
        and not decision.lost
        and decision.to_redo is None
        and marks.is_complete_and_intact()
    )
