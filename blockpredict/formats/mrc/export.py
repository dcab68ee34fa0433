"""Exporting an output as one MRC2014 file, in the place of its raw data."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.errors import ConfigError, StopRunError
from blockpredict.formats.common.lengths import known_units
from blockpredict.formats.common.plain_voxels import PIECE_BYTES, write_voxels
from blockpredict.formats.common.range_text import range_text
from blockpredict.geometry.blocks import triple
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.units import convert
from blockpredict.plans import Plan
from blockpredict.stages.exporter import FileExporter, Read

# The mode and the type in the file. MRC's bytes are signed, and it has no wider integers.
_MODES = {
    "uint8": (6, "<u2"),
    "uint16": (6, "<u2"),
    "uint32": (2, "<f4"),
    "float16": (12, "<f2"),
    "float32": (2, "<f4"),
}
_HIGHEST_EXACT = 2**24  # whole number in float32
_STACK_OF_VOLUMES = 401


class MrcExporter(FileExporter):
    """Writes one channel. Time points make a stack of volumes."""

    label_dtype = "uint16"
    most_bytes_held = 2 * PIECE_BYTES

    def check(self) -> None:
        super().check()
        output = self.output
        if output.dtype not in _MODES:
            raise ConfigError(
                f"{output.path} would hold {output.dtype}, which MRC lacks. "
                f"Set the output's dtype to one of {', '.join(_MODES)}, or write zarr."
            )
        if (channels := math.prod(output.stored_channels)) > 1:
            raise ConfigError(
                f"{output.path} would have {channels} channels, but an MRC file holds one. Set "
                "the output's `channels` or `argmax`, and add an output for each further channel."
            )
        convert(1, known_units(self.plan, output.path), "angstrom")  # refuses what is no length

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if (stored := np.dtype(_MODES[self.output.dtype][1]).name) != self.output.dtype:
            yield f"MRC has no {self.output.dtype}, so it holds the same numbers as {stored}."

    def write_file(self, draft: Path, read: Read) -> None:
        header = _header(self.plan, known_units(self.plan, self.output.path))
        header.mode, dtype = _MODES[self.output.dtype]
        if self.output.range:
            header.nlabl, header.label[0] = 1, range_text(self.output.dtype, self.output.range)
        order = triple([3 - header[name] for name in ("maps", "mapr", "mapc")])
        with draft.open("wb") as file:
            file.seek(header.nbytes)
            pieces = write_voxels(file, self.plan, self.output, read, np.dtype(dtype), order)
            low, high, header.dmean, header.rms = _statistics(pieces)
            header.dmin, header.dmax = low, high
            file.seek(0)
            file.write(header.tobytes())
        if self.output.dtype == "uint32" and high > _HIGHEST_EXACT:
            raise StopRunError(
                f"{self.output.path} can't hold the label {high:,.0f}, since MRC's end at "
                f"{_HIGHEST_EXACT:,}. Write zarr, TIFF or NIfTI."
            )


def _statistics(pieces: Iterable[NDArray[Any]]) -> tuple[float, float, float, float]:
    """Return the least and the greatest value, the mean and the standard deviation."""
    low, high, count, mean, squares = math.inf, -math.inf, 0, 0.0, 0.0
    for plane in (plane.astype(float) for piece in pieces for plane in piece[0]):
        low, high = min(low, plane.min()), max(high, plane.max())
        gap, share = plane.mean() - mean, plane.size / (count + plane.size)
        squares += plane.size * plane.var() + gap**2 * count * share
        mean, count = mean + gap * share, count + plane.size
    return low, high, mean, math.sqrt(squares / count)


def _header(plan: Plan, units: str | None) -> Any:
    from mrcfile.dtypes import HEADER_DTYPE  # only this stage needs it

    header: Any = np.zeros((), HEADER_DTYPE.newbyteorder("<")).view(np.recarray)
    header.map, header.machst, header.nversion = b"MAP ", [0x44, 0x44, 0, 0], 20141
    header.maps, header.mapr, header.mapc, header.cellb = 3, 2, 1, (90, 90, 90)
    header.ispg = int(plan.ndim == 3)
    size, corner = (
        [convert(value, units, "angstrom") for value in values[::-1]]
        for values in (plan.voxel_size, plan.offset)
    )
    header.mx, header.my, header.mz = plan.shape[::-1]
    header.cella, header.origin = tuple(np.multiply(size, plan.shape[::-1])), tuple(corner)
    if (raw := plan.base.header) and raw.format == "mrc":
        maps, fields = axis_maps(raw.grid, plan), raw.fields
        kept = ["cellb"] + ["maps", "mapr", "mapc"] * (plan.ndim == 3)
        if plan.shape == raw.grid.shape and all(each.ratio == 1 for each in maps):
            kept += ["mx", "my", "mz", "cella", "ispg"]
        for name in kept:
            header[name] = tuple(value) if isinstance(value := fields[name], list) else value
        # Some programs place a map by the numbers of its first section, row and column.
        names = {"nzstart": "maps", "nystart": "mapr", "nxstart": "mapc"}
        along = {name: maps[3 - header[axis]] for name, axis in names.items()}
        starts = {name: (fields[name] + each.start) / each.ratio for name, each in along.items()}
        is_used = any(fields[name] for name in names) and (any(corner) or not any(fields["origin"]))
        if is_used and all(start.denominator == 1 for start in starts.values()):
            for name, start in starts.items():
                header[name] = int(start)
            if not any(fields["origin"]):
                header.origin = (0, 0, 0)
    header.nz, header.ny, header.nx = (plan.shape[3 - header[n]] for n in ("maps", "mapr", "mapc"))
    if plan.time_points or header.ispg >= _STACK_OF_VOLUMES:
        header.cella.z, header.mz = size[2] * header.nz, header.nz
        header.ispg = _STACK_OF_VOLUMES if plan.time_points else 1
        header.nz *= plan.time_count
    return header
