"""The task of a config with `segment`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from blockpredict.config import Config
from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.existing import Existing
from blockpredict.plans import Plan
from blockpredict.stages.stage import Stage
from blockpredict.tasks.panels import Cuts, TaskPreview
from blockpredict.tasks.segment.merge_cost import review_merge
from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.planning import draft_plan
from blockpredict.tasks.segment.preview import preview_objects
from blockpredict.tasks.segment.reports import stored_report
from blockpredict.tasks.segment.summary import summarize_method
from blockpredict.tasks.task import Task, TaskSummary
from blockpredict.volumes.sources import Sources


class Segment(Task[SegmentPlan, Sources]):
    """Turns the input into objects, by a method of `tables.METHODS`."""

    plan_type, sources_type = SegmentPlan, Sources

    def plan(
        self,
        config: Config,
        sources: Sources,
        adopted: Sequence[Existing | None],
        started: SegmentPlan | None,
    ) -> SegmentPlan:
        return method_of(draft_plan(config, sources, adopted, started)).load_code(sources)

    def code_files(self, plan: SegmentPlan, sources: Sources) -> Sequence[Path]:
        return list(map(Path, plan.code.files))

    def stages(self, plan: SegmentPlan) -> list[Stage[Plan]]:
        return method_of(plan).stages()

    def review(
        self, plan: SegmentPlan, sources: Sources, outside: Flags, will_run: bool
    ) -> Iterator[str]:
        if plan.settings.keeps_ids or plan.settings.runs_code:  # no merge, or too slow to sample
            return iter(())
        return review_merge(plan, sources, outside, will_run)

    def findings(self, plan: SegmentPlan) -> Iterator[str]:
        return stored_report(plan)

    def summary(self, plan: SegmentPlan) -> TaskSummary:
        return summarize_method(plan)

    def preview(self, plan: SegmentPlan, sources: Sources, cuts: Cuts) -> TaskPreview:
        return preview_objects(plan, sources, cuts)

    def sharing_work(self, configs: Sequence[Config]) -> Iterator[Config]:
        """Let segmentations that differ only in their merge reuse the fragments of the first."""
        firsts: dict[str, Config] = {}
        for config in configs:
            if (segment := config.segment) and not segment.reuse:
                key = repr((segment.for_fragments, config.input, config.mask, config.roi))
                if (first := firsts.setdefault(key, config)) is not config:
                    sharing = segment.model_copy(update={"reuse": str(first.run_folder)})
                    config = config.model_copy(update={"segment": sharing})
            yield config
