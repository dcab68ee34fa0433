"""The plans that a job's config, model and inputs give as they are now. Nothing here writes."""

from collections.abc import Callable, Sequence
from functools import cached_property

from blockpredict.jobs.block_count import check_block_count
from blockpredict.jobs.settings import code_of, config_hash, recipe_of, short_hash
from blockpredict.outputs.existing import Existing
from blockpredict.plans import Plan
from blockpredict.stages.exporter import check_formats
from blockpredict.stages.extra import extras_of
from blockpredict.tasks.task import task_named
from blockpredict.volumes.sources import Sources


class Drafts:
    """Makes each plan once. `report` is told the progress of long reads."""

    def __init__(self, sources: Sources, report: Callable[[str], None] = lambda _: None) -> None:
        self.config, self.sources, self.report = sources.config, sources, report
        self.task = task_named(self.config.task)
        self._for_resuming: Plan | None = None
        self._remeasured: Plan | None = None

    @cached_property
    def outline(self) -> Plan:
        """The plan for new outputs, without what takes a pass over the input. It can't be run."""
        return self._draft()

    def for_new_run(
        self, adopted: Sequence[Existing | None] = (), without_workers: bool = False
    ) -> Plan:
        """Return the plan for outputs that are new, or that follow the arrays in `adopted`.

        See `Measuring.measured` for `without_workers`.
        """
        plan = self._draft(adopted) if any(adopted) else self.outline
        check_formats(plan)
        return self._measured(plan, without_workers)

    def for_resuming(self, old: Plan) -> Plan:
        """Return the outline with the geometry and padding of a started run."""
        self._for_resuming = self._for_resuming or self._draft(started=old)
        return self._for_resuming

    def remeasured(self, old: Plan) -> Plan:
        """Return the same with the statistics that the input has now."""
        if self._remeasured is None:
            bare = old.model_copy(update={"time_points": ()})
            draft = self._draft(started=bare) if old.time_points else self.for_resuming(old)
            self._remeasured = self._measured(draft, without_workers=True)
        return self._remeasured

    def _measured(self, plan: Plan, without_workers: bool) -> Plan:
        found: Plan = self.task.measuring(plan, self.sources).measured(self.report, without_workers)
        return found.model_copy(update={"statistics_seen": statistics_hashes(found)})

    def _draft(self, adopted: Sequence[Existing | None] = (), started: Plan | None = None) -> Plan:
        config, sources = self.config, self.sources
        started = started if started and started.task == config.task else None
        plan = self.task.plan(config, sources, adopted or [None] * len(config.output), started)
        check_block_count(plan)
        for extra, setting in extras_of(plan):
            extra.check(setting, plan)
        code = code_of(self.task.code_files(plan, sources))
        own = {"recipe": recipe_of(plan), "config_hash": config_hash(config), "code": code}
        return plan.model_copy(update=own)


def statistics_hashes(plan: Plan) -> tuple[str, ...]:
    """Return a hash of each time point's statistics, or nothing if the job measures none."""
    if plan.statistics(0) is None:
        return ()
    return tuple(short_hash(plan.statistics(time)) for time in range(plan.time_count))
