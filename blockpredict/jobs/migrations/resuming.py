"""Comparing an old run with its config and files, where only the release makes a difference."""

from collections.abc import Callable

from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.migrations import chains, fragments, headers, nnunet
from blockpredict.jobs.migrations.rulings import Ruling
from blockpredict.jobs.migrations.stored_plans import is_old
from blockpredict.plans import Plan
from blockpredict.stages.job_record import BlockSet, JobRecord
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.sources import PredictSources


def with_present_digest(old: Plan, drafts: Drafts) -> Plan:
    """Return a stored plan with its model's hash as that is taken now, if it is the same model."""
    sources = drafts.sources
    if not (is_old(old) and isinstance(old, PredictPlan) and isinstance(sources, PredictSources)):
        return old
    from blockpredict.jobs.migrations.digests import former_digests  # it imports torch

    if old.model.digest not in former_digests(sources.model):
        return old
    model = old.model.model_copy(update={"digest": sources.model.digest})
    return old.model_copy(update={"model": model})


def as_read_now(old: Plan, draft: Plan, drafts: Drafts, seconds: float) -> Plan:
    """Return a stored plan without the differences from its draft that are only the release's."""
    if not is_old(old) or old.task != draft.task:
        return old
    sources = drafts.sources
    old = headers.with_corrected_info(old, draft, sources, drafts.report, seconds)
    if isinstance(old, PredictPlan) and isinstance(sources, PredictSources):
        from blockpredict.tasks.predict.vectors import check_vectors  # it imports torch

        assert isinstance(draft, PredictPlan)
        check_vectors(draft, sources, sources.model, None)  # no old release did at the start
        if nnunet.is_unmeasured_nnunet(old):
            old = nnunet.with_present_spacing(old, draft)
    return chains.without_idle_keys(old, draft, drafts)


def hints(old: Plan, draft: Plan, drafts: Drafts, causes: list[str]) -> list[str]:
    """Say which of the differences that remain may be an old release's fault."""
    if not is_old(old):
        return []
    return [*headers.misread_volumes(old, draft, drafts.sources), *chains.hints(old, causes)]


def to_go_on_with(old: Plan, resumed: Plan) -> Plan:
    """Return the plan for resuming, with what an old run must keep."""
    if not is_old(old):
        return resumed
    resumed = headers.with_placement_of(old, resumed)
    if isinstance(old, PredictPlan) and nnunet.is_unmeasured_nnunet(old):
        return nnunet.with_spacing_of(old, resumed)
    return resumed


def ruling(
    old: Plan,
    record: JobRecord,
    drafts: Drafts | None,
    is_finished: bool,
    is_edited: bool,
    again: Callable[[], BlockSet],
) -> Ruling:
    """Judge a run whose blocks this release may define otherwise than the one that began it.

    `again` returns the blocks that are edited or lost. With no `drafts`, no input is measured.
    """
    if not getattr(old, "firm_edges", True):
        return fragments.ruling(record, is_finished and not again()["s0"].any(), is_edited)
    if drafts and is_old(old) and isinstance(old, PredictPlan) and nnunet.is_unmeasured_nnunet(old):
        has_work = not is_finished or any(flags.any() for flags in again().values())
        if has_work:
            return nnunet.ruling(old, record.plan, drafts.remeasured(old))
    return Ruling(record.plan)
