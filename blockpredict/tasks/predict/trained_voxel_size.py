"""Offering the voxel size or diameter that a model's file names. It is never applied unasked."""

from collections.abc import Iterator

import numpy as np

from blockpredict.config.quantities import format_list
from blockpredict.geometry.units import KNOWN_UNITS, canonical_unit, convert
from blockpredict.tasks.predict.plan import PredictPlan

_SAME_SIZE = 0.01  # relative


def diameter_offer(plan: PredictPlan) -> Iterator[str]:
    """Yield a note with the diameter that Cellpose would assume, if it would resize the input."""
    settings, own, labels = plan.config.model, plan.model.diameter, plan.model.labels_diameter
    if settings.diameter or settings.voxel_size or not (own and labels):
        return
    if abs(labels - own) > _SAME_SIZE * own:
        yield (
            f"The net takes cells of {own:g} pixels, and those that it was trained on had "
            f"{labels:.4g} before they were resized. The input is not resized unless you add "
            f"`diameter: {labels:.4g}` to model, or that of your own cells."
        )


def voxel_size_offer(plan: PredictPlan) -> Iterator[str]:
    """Yield a note with that size, unless the input has it or the config sets one."""
    first, trained = plan.inputs[0].info, plan.model.voxel_sides
    if not trained or plan.config.model.voxel_size:
        return
    if any(canonical_unit(unit) not in KNOWN_UNITS for _, unit in trained):
        return
    is_known = first.units in KNOWN_UNITS and first.origins["voxel_size"] != "default"
    units = first.units if is_known else "nm"
    size = [convert(side, unit, units) for side, unit in trained]
    own = first.voxel_size[-len(trained) :]
    if is_known and np.allclose(own, size, rtol=_SAME_SIZE, atol=0):
        return
    found = format_list(own) if is_known else "no known voxel size or units"
    yield (
        f"The model's file names a voxel size of {format_list(size)} {units}, and the input has "
        f"{found}. It is not resampled unless you add `voxel_size: {format_list(size)}` and "
        f"`units: {units}` to model."
    )
