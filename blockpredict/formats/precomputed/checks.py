"""What a run would do with its precomputed volumes, and what that format can't hold."""

import os
from collections.abc import Iterator

from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError, OutputError
from blockpredict.formats.precomputed.export import PrecomputedInfo, volumes_among
from blockpredict.formats.precomputed.writing import DTYPES, translation, voxel_offset
from blockpredict.geometry.volume_info import VolumeFacts
from blockpredict.plans import Plan
from blockpredict.tasks.task import stages_of


def volumes_to_replace(plan: Plan, overwrite: bool) -> tuple[str, ...]:
    """Return the volumes of other runs, or with an edited `info`, that `overwrite` replaces."""
    replaced = []
    for stage in volumes_among(stages_of(plan)):
        _check_fits(stage)
        volume = stage.volume
        is_file = os.path.lexists(volume.path) and not volume.path.is_dir()
        if is_file or not (volume.is_empty() or volume.is_of_a_run()):
            raise OutputError(
                f"{volume.path} exists, and blockpredict did not write it, so it is left alone, "
                "with --overwrite too. Move it away, or give another output path."
            )
        if volume.is_empty() or volume.has_our_info():
            continue
        if not volume.is_ours() or os.path.lexists(volume.info_file):
            replaced.append(str(volume.path))
    if replaced and not overwrite:
        raise OutputError(
            f"{replaced[0]} was written by another run, or its `info` was edited.\n"
            "Move it away, give another output path, or replace it with --overwrite."
        )
    return tuple(replaced)


def _check_fits(stage: PrecomputedInfo) -> None:
    plan, path = stage.plan, stage.volume.path
    if stage.output.dtype not in DTYPES:
        raise ConfigError(
            f"{path} would hold {stage.output.dtype}, which the precomputed format lacks. "
            f"Set the output's dtype to one of {', '.join(DTYPES)}, or write zarr."
        )
    if plan.time_points:
        raise ConfigError(
            f"{path} would need a time axis, which the precomputed format lacks. "
            "Set input.time to one number, or write zarr."
        )
    # A run of an earlier release goes on in nanometres.
    if not plan.units and not _may_be_nanometres(plan.base) and plan.first_version > 2:
        raise ConfigError(
            f"{path} needs a voxel size in nanometres, but the input's, "
            f"{format_list(plan.base.voxel_size[-plan.ndim :])}, has no unit. "
            "Set input.units, such as nm or um."
        )
    stage.volume.info()  # refuses a unit that can't be converted to nm
    for level in range(stage.output.levels):
        if any(abs(n - round(n)) > 1e-6 for n in voxel_offset(plan, level)):
            voxel_size = plan.levels[level].voxel_size[-plan.ndim :]
            advice = f", set `levels: {level}`" if level else ""
            raise ConfigError(
                f"{path} can't start at {format_list(plan.offset[-plan.ndim :])}: a precomputed "
                f"offset is in whole voxels, and those of level {level} are "
                f"{format_list(voxel_size)}. Move it to a multiple of that with `roi` or "
                f"input.offset{advice}, or write zarr."
            )


def _may_be_nanometres(facts: VolumeFacts) -> bool:
    """Whether a voxel size is 1, so unknown, or in daisy's attributes, which hold whole nm."""
    source = facts.origins["voxel_size"]
    is_daisys = "`resolution`" in source or "`voxel_size`" in source
    is_whole = all(float(side).is_integer() for side in facts.voxel_size)
    return set(facts.voxel_size) == {1} or (is_daisys and is_whole)


def precomputed_notes(plan: Plan) -> Iterator[str]:
    for stage in volumes_among(stages_of(plan)):
        moved = [float(voxels) for voxels in translation(plan)[::-1]]
        yield (
            f"{stage.volume.path} is written as precomputed once all blocks are in "
            f"{stage.output.path}."
            + ("" if plan.units else " The input has no unit, so the volume's is nm.")
            + (
                " The format counts from a voxel's corner, and the input from its centre: to "
                f"overlay them in neuroglancer, translate its source by {format_list(moved)} "
                "voxels in x, y, z."
            )
            * any(moved)
        )
