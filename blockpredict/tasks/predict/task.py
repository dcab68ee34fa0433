"""The task of a config with `model`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import Config, ModelConfig
from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.existing import Existing
from blockpredict.plans import Plan
from blockpredict.stages.output_stage import Arrays
from blockpredict.stages.stage import Stage, whole_volume
from blockpredict.tasks.panels import Cuts, TaskPreview
from blockpredict.tasks.predict.calibration import CalibrationStage
from blockpredict.tasks.predict.idle_settings import misleading_settings
from blockpredict.tasks.predict.measuring import PredictMeasuring
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.reach import needed_input, reach_of
from blockpredict.tasks.predict.sources import PredictSources
from blockpredict.tasks.predict.stage import PredictStage
from blockpredict.tasks.predict.summary import summarize_model
from blockpredict.tasks.task import Reach, Task, TaskSummary


class Predict(Task[PredictPlan, PredictSources]):
    """Applies a model to every block."""

    plan_type, sources_type = PredictPlan, PredictSources
    measuring = PredictMeasuring
    is_local = True
    recheck_source = "the model"
    can_tune = True

    def plan(
        self,
        config: Config,
        sources: PredictSources,
        adopted: Sequence[Existing | None],
        started: PredictPlan | None,
    ) -> PredictPlan:
        from blockpredict.tasks.predict.planning import draft_plan  # torch takes seconds to import

        return draft_plan(config, sources, sources.model, adopted, started)

    def stages(self, plan: PredictPlan) -> list[Stage[Plan]]:
        blocks, arrays = plan.blocks(), Arrays(plan)
        first = [CalibrationStage.of(plan)] if plan.config.model.is_calibrated else []
        needs = tuple(map(whole_volume, first))
        main = PredictStage(
            plan=plan, name="s0", title="Blocks", blocks=blocks, product=arrays, needs=needs
        )
        return [*first, main]

    def review(
        self, plan: PredictPlan, sources: PredictSources, outside: Flags, will_run: bool
    ) -> Iterator[str]:
        from blockpredict.tasks.predict.other_statistics import fixing_would_help

        if not will_run and fixing_would_help(plan, sources):  # it takes a second trace
            yield (
                "`model.statistics: fixed` would make this model local, with no seams and no "
                "overlap. It changes the result: `tune` shows by how much, and its speed."
            )
        asked = sources.model.recipe.pads(len(plan.inputs))
        for setting, used, own in zip(sources.config.input, plan.config.input, asked, strict=True):
            if own not in (None, used.pad) and "pad" not in setting.model_fields_set:
                yield (
                    f"The model asks for padding with {own}, but this run began with {used.pad} "
                    "and keeps that. Values near the volume's faces differ; a new output gets the "
                    "model's padding."
                )

    def summary(self, plan: PredictPlan) -> TaskSummary:
        return summarize_model(plan)

    def warnings(self, plan: PredictPlan) -> Iterator[str]:
        from blockpredict.tasks.predict.layout import rereading_warnings

        yield from misleading_settings(plan)
        yield from rereading_warnings(plan)

    def needed_input(self, plan: PredictPlan, roi: Roi) -> Roi:
        return needed_input(plan, roi)

    def reach(self, plan: PredictPlan, sources: PredictSources) -> Reach:
        return reach_of(plan, has_statistics=sources.model.preprocessing is not None)

    def preview(self, plan: PredictPlan, sources: PredictSources, cuts: Cuts) -> TaskPreview:
        from blockpredict.tasks.predict.preview import preview_prediction

        return preview_prediction(plan, sources, cuts)

    def computing(
        self, plan: PredictPlan, sources: PredictSources, time: int
    ) -> AbstractContextManager[Callable[[Roi], list[NDArray[Any]]]]:
        from blockpredict.tasks.predict.plain_predictions import plain_predictions

        return plain_predictions(plan, sources, time, as_stored=True)

    def recheck(
        self,
        plan: PredictPlan,
        sources: PredictSources,
        blocks: Sequence[int],
        devices: Collection[str],
    ) -> Iterator[str | None]:
        from blockpredict.tasks.predict.comparison import compare_with_model

        return compare_with_model(plan, sources, blocks, devices)

    def tune(
        self, plan: PredictPlan, sources: PredictSources, outside: Flags, with_compile: bool
    ) -> Iterator[tuple[str, str]]:
        from blockpredict.tasks.predict.tune import Tuner
        from blockpredict.tasks.predict.tune_report import tuning_report

        return tuning_report(Tuner(plan, sources, outside), with_compile)

    def code_files(self, plan: PredictPlan, sources: PredictSources) -> Sequence[Path] | None:
        return None if "module" in sources.kept else sorted(sources.model.files)

    def model_to_preload(self, config: Config) -> ModelConfig:
        return config.model
