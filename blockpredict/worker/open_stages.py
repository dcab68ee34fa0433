"""The jobs and stages that a worker has open."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import Flags
from blockpredict.jobs.block_inputs import BlockSource, block_inputs, measured_inputs
from blockpredict.machine.devices import Slot
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import counter_part
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.locks import lock_as_worker
from blockpredict.runfolder.round_listing import ListedBatch
from blockpredict.runfolder.stored_plan import read_plan
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext, Written
from blockpredict.tasks.task import record_of, sources_of
from blockpredict.volumes.sources import Sources

Key = tuple[int, str, int]  # the number of a job, the name of its stage, and a time point


@dataclass
class _OpenJob:
    """A job's record and sources, which its stages share."""

    record: JobRecord
    sources: Sources
    held: ExitStack

    @cached_property
    def inputs(self) -> list[BlockSource]:
        self.sources.check_volumes(self.record.plan)
        return block_inputs(self.record.plan, self.sources)

    def outside(self) -> Flags:
        if self.record.outside is None:
            raise StopRunError(f"{self.record.folder} was deleted during the run.")
        return self.record.outside


@dataclass(frozen=True)
class OpenStage:
    """A stage with its processor for one time point."""

    stage: Stage[Plan]
    processor: BlockProcessor
    record: JobRecord
    inputs: list[BlockSource]  # those that it reads

    @contextmanager
    def reading(self, index: int) -> Iterator[dict[int, int]]:
        """Yield the hashes of what a block is made from, while it is read and computed."""
        with ExitStack() as held:
            yield {i.part: held.enter_context(i.reading(self.stage, index)) for i in self.inputs}

    def add_to_record(self, index: int, made_from: dict[int, int], written: Written) -> None:
        counts = {counter_part(i): written.counts[n] for i, n in enumerate(self.stage.counters)}
        entries = ((index, *each) for each in {**made_from, **written.checksums, **counts}.items())
        generation, device = self.record.plan.generation, self.processor.device_type
        self.record.of[self.stage.name].add(entries, generation, device)


class OpenStages:
    """Opens a stage on first use, and then closes those in which no block is held."""

    def __init__(
        self,
        slot: Slot,
        note: Callable[[str], None],
        planned_sources: Callable[[int], Sources | None] = lambda _: None,
    ) -> None:
        """`planned_sources` returns what planning has opened for a job, in a run in one process."""
        self._slot, self._note, self._planned_sources = slot, note, planned_sources
        self._jobs: dict[int, _OpenJob] = {}
        self._open: dict[Key, OpenStage] = {}
        self._users: Counter[Key] = Counter()
        self._kept: dict[str, Any] = {}
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, batch: ListedBatch) -> Iterator[OpenStage | None]:
        """Keep a stage from being closed. Yields None if it is not open yet."""
        key = batch.job, batch.stage, batch.time
        with self._lock:
            self._users[key] += 1
        try:
            yield self._open.get(key)
        finally:
            with self._lock:
                self._users -= Counter([key])

    def open(self, batch: ListedBatch) -> OpenStage:
        """Return the stage of a batch. Only the computing thread calls this."""
        key = batch.job, batch.stage, batch.time
        if key not in self._open:
            known = self._jobs.get(batch.job)
            is_current = known and known.record.plan.generation >= batch.generation
            self.close_unused(batch.job if is_current else None)
            if batch.job not in self._jobs:
                self._jobs[batch.job] = self._open_job(batch)
            job = self._jobs[batch.job]
            stage = job.record.stages[batch.stage]
            inputs = [i for i in job.inputs if i.is_read_by(stage)] if stage.reads_input else []
            inputs += measured_inputs(stage.plan, job.sources) if stage.reads_measured else []
            sources = job.sources.at(stage.plan, batch.time) if inputs else job.sources
            context = StageContext(batch.time, sources, self._slot, self._note, job.outside)
            self._open[key] = OpenStage(stage, stage.open(context), job.record, inputs)
        return self._open[key]

    def close_unused(self, but_job: int | None = None) -> None:
        with self._lock:
            self._open = {key: each for key, each in self._open.items() if self._users[key]}
            unused = self._jobs.keys() - {but_job, *(job for job, _, _ in self._open)}
        for number in unused:
            self._jobs.pop(number).held.close()

    def _open_job(self, batch: ListedBatch) -> _OpenJob:
        folder = RunFolder(Path(batch.run_folder))
        with ExitStack() as held:
            if self._slot.threads is not None:  # else the scheduler's own locks cover it
                held.enter_context(lock_as_worker(folder))
            plan = read_plan(folder)
            if plan is None:
                raise FileNotFoundError(
                    f"There is no plan in {folder.path}. Check that this host sees that folder."
                )
            if plan.run_id != batch.run_id:
                raise StopRunError(f"{folder.path} was taken over by another run.")
            if (sources := self._planned_sources(batch.job)) is None:
                sources = sources_of(plan.config, self._kept)
                held.callback(sources.close)
            return _OpenJob(record_of(plan), sources, held.pop_all())
