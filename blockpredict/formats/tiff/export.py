"""Exporting an output as one OME-TIFF file."""

from collections.abc import Iterator
from pathlib import Path

from blockpredict.errors import ConfigError
from blockpredict.formats.tiff.writing import DTYPES, PIECE_BYTES, is_for_imagej, write_ome_tiff
from blockpredict.geometry.units import KNOWN_UNITS
from blockpredict.stages.exporter import FileExporter, Read


class TiffExporter(FileExporter):
    """Writes all levels and time points of an output."""

    label_dtype = "uint32"
    has_levels = True
    most_bytes_held = 2 * PIECE_BYTES

    @property
    def format_title(self) -> str:
        return "OME-TIFF"

    def check(self) -> None:
        output, units = self.output, self.plan.units
        if output.dtype not in DTYPES:
            raise ConfigError(
                f"{output.path} would hold {output.dtype}, which OME-TIFF lacks. "
                f"Set the output's dtype to one of {', '.join(DTYPES)}, or write zarr."
            )
        if units and units not in KNOWN_UNITS:
            raise ConfigError(
                f"{output.path} can't hold the voxel size, since OME has no unit `{units}`. "
                f"Set input.units to one of {', '.join(KNOWN_UNITS)}, or write zarr."
            )

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if not (is_for_imagej(self.plan, self.output) or ".ome." in Path(self.output.path).name):
            cause = "levels" if self.output.levels > 1 else "over 4 GB, or an extreme pixel size"
            yield f"It has {cause}, so ImageJ opens it only through Bio-Formats."

    def write_file(self, draft: Path, read: Read) -> None:
        write_ome_tiff(self.plan, self.output, draft, read)
