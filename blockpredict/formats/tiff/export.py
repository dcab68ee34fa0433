"""Exporting an output as one OME-TIFF file."""

from pathlib import Path

from blockpredict.errors import ConfigError
from blockpredict.formats.tiff.writing import DTYPES, PIECE_BYTES, write_ome_tiff
from blockpredict.geometry.units import KNOWN_UNITS
from blockpredict.stages.exporter import FileExporter, Read


class TiffExporter(FileExporter):
    """Writes the finest level of an output, with all its time points."""

    label_dtype = "uint32"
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
        if output.layout == "ome":
            raise ConfigError(
                f"{output.path} is a TIFF with one level, but `layout: ome` asks for OME-Zarr. "
                "Remove `layout` and `levels`, or use a path such as prediction.ome.zarr."
            )
        if units and units not in KNOWN_UNITS:
            raise ConfigError(
                f"{output.path} can't hold the voxel size, since OME has no unit `{units}`. "
                f"Set input.units to one of {', '.join(KNOWN_UNITS)}, or write zarr."
            )

    def write_file(self, draft: Path, read: Read) -> None:
        write_ome_tiff(self.plan, self.output, draft, read)
