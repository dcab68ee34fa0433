"""What a run would do with its TIFF files, and what such a file can't hold."""

from collections.abc import Iterator

from blockpredict.errors import ConfigError
from blockpredict.formats.tiff.export import exports_among
from blockpredict.formats.tiff.writing import DTYPES
from blockpredict.geometry.units import KNOWN_UNITS
from blockpredict.plans import Plan
from blockpredict.tasks.task import stages_of


def check_tiffs(plan: Plan) -> None:
    """Refuse an output that a TIFF can't hold."""
    for stage in exports_among(stages_of(plan)):
        if stage.output.dtype not in DTYPES:
            raise ConfigError(
                f"{stage.file} would hold {stage.output.dtype}, which OME-TIFF lacks. "
                f"Set the output's dtype to one of {', '.join(DTYPES)}, or write zarr."
            )
        if stage.output.layout == "ome":
            raise ConfigError(
                f"{stage.file} is a TIFF with one level, but `layout: ome` asks for OME-Zarr. "
                "Remove `layout` and `levels`, or use a path such as prediction.ome.zarr."
            )
        # A run of an earlier release goes on, and its file says that the unit is unknown.
        if plan.units and plan.units not in KNOWN_UNITS and plan.first_version > 2:
            raise ConfigError(
                f"{stage.file} can't hold the voxel size, since OME has no unit `{plan.units}`. "
                f"Set input.units to one of {', '.join(KNOWN_UNITS)}, or write zarr."
            )


def tiff_notes(plan: Plan) -> Iterator[str]:
    for stage in exports_among(stages_of(plan)):
        yield f"{stage.file} is written as OME-TIFF once all blocks are in {stage.output.path}."
