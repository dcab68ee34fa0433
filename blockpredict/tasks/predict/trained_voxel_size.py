"""Offering the voxel size, diameter or axes that a model may need. None is applied unasked."""

from collections.abc import Iterator

import numpy as np

from blockpredict.config.quantities import format_list
from blockpredict.geometry.units import KNOWN_UNITS, canonical_unit, convert
from blockpredict.tasks.predict.plan import PredictPlan

_SAME_SIZE = 0.01  # relative


def axes_offer(plan: PredictPlan) -> Iterator[str]:
    """Yield a note for a NIfTI, which most training code loads with x first."""
    first, names = plan.inputs[0].info.as_given, "zyx"[-plan.model.ndim :]
    is_known = plan.config.model.axes or plan.model.axes[-1].spreads  # nnU-Net's and Cellpose's
    if "nifti" in first.format and first.axes_as_guessed and not is_known:
        yield (
            f"The net gets this NIfTI as {', '.join(names)}. If it was trained on arrays from "
            f"MONAI, TorchIO or nibabel, add `axes: [{', '.join(names[::-1])}]` to model."
        )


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
