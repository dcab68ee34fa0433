"""Exporting an output as one NIfTI file, in the place of its raw data."""

import contextlib
import gzip
import math
import shutil
import tempfile
from collections import deque
from pathlib import Path
from typing import IO, Any

import numpy as np

from blockpredict.errors import ConfigError
from blockpredict.formats.common.plain_voxels import PIECE_BYTES, write_voxels
from blockpredict.formats.common.range_text import range_text
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.units import convert
from blockpredict.outputs.metadata import time_axis
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.exporter import FileExporter, Read

_LONGEST_SIDE = 2**15 - 1  # of NIfTI-1
_UNITS = {None: "unknown", "m": "meter", "mm": "mm", "um": "micron"}
_LONG_UNITS = ("cm", "inch", "dm", "foot", "km")  # they become mm, and shorter ones um
_TIME_UNITS = {"s": "sec", "ms": "msec", "us": "usec"}
_SECONDS = {"ps": 1e-12, "ns": 1e-9, "min": 60, "h": 3600, "d": 86400}


class NiftiExporter(FileExporter):
    """Writes x, y, z, then time, then channels as the components of a vector."""

    label_dtype = "uint32"
    most_bytes_held = 2 * PIECE_BYTES

    def check(self) -> None:
        super().check()
        if self.output.dtype == "float16":
            raise ConfigError(
                f"{self.output.path} would hold float16, which NIfTI lacks. Set the output's dtype "
                "to float32 or uint8, or write zarr."
            )
        convert(1, self.plan.units, "mm")  # refuses a unit that is no length

    def write_file(self, draft: Path, read: Read) -> None:
        header, is_packed = _header(self.plan, self.output), self.output.path[-1] in "zZ"
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(draft.open("wb"))
            plain: IO[bytes] = file
            if is_packed:  # which takes the voxels in the file's order, and not in that of chunks
                plain = stack.enter_context(tempfile.TemporaryFile(dir=draft.parent))
            header.write_to(plain)
            deque(write_voxels(plain, self.plan, self.output, read, header.get_data_dtype()), 0)
            if is_packed:
                plain.seek(0)
                with gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
                    shutil.copyfileobj(plain, packed, 1 << 20)


def _header(plan: Plan, output: OutputPlan) -> Any:
    import nibabel  # only this stage needs it

    raw = plan.base.header if plan.base.header and plan.base.header.format == "nifti" else None
    shape = [*plan.shape[::-1], plan.time_count, math.prod(output.stored_channels)]
    rank = 5 if shape[4] > 1 else 4 if plan.time_points else plan.ndim
    is_wide = max(shape) > _LONGEST_SIDE or (raw and raw.fields["sizeof_hdr"] > 348)
    kind: Any = nibabel.Nifti2Header if is_wide else nibabel.Nifti1Header
    header = kind()
    header.set_data_dtype(output.dtype)
    header.set_data_shape(shape[:rank])
    if rank == 5:
        header.set_intent("vector")
    if output.range:  # not as a slope, since ITK crashes on a vector image that has one
        header["descrip"], header["scl_slope"] = range_text(output.dtype, output.range), 0
    unit = plan.units if plan.units in _UNITS else "mm" if plan.units in _LONG_UNITS else "um"
    if not (raw and _place_as_raw(header, plan)):
        size, corner = (
            np.array([convert(value, plan.units, unit) for value in values[::-1]])
            for values in (plan.voxel_size, plan.offset)
        )
        direction = np.array(plan.base.direction or np.eye(3))[::-1, ::-1].T
        affine = np.eye(4)
        affine[:3] = direction @ np.column_stack([np.diag(size), corner + size / 2])
        header.set_qform(affine, "aligned")
        header.set_sform(affine, "aligned")
    when = time_axis(plan)
    seconds = _SECONDS.get(when.units or "")
    time_unit = "sec" if seconds else _TIME_UNITS.get(when.units or "")
    if plan.time_points and not when.times:
        header["pixdim"][4], header["toffset"] = np.multiply([when.step, when.start], seconds or 1)
    header.set_xyzt_units(_UNITS[unit], None if when.times else time_unit)
    return header


def _place_as_raw(header: Any, plan: Plan) -> bool:
    """Give it the raw data's qform and sform, moved to our voxels. On its own, no bit changes."""
    raw = plan.base.header
    assert raw
    maps = axis_maps(raw.grid, plan)[::-1]
    ratios = np.array([float(each.ratio) for each in maps])
    first = np.array([float(each.start + (each.ratio - 1) / 2) for each in maps])  # voxel's centre
    if first.any() and not (raw.fields["qform_code"] or raw.fields["sform_code"]):
        return False
    for name, value in raw.fields.items():
        if name != "sizeof_hdr":
            header[name] = value
    header["pixdim"][4:] = 1
    if first.any() and header["qform_code"]:
        for axis, value in zip("xyz", header.get_qform() @ [*first, 1], strict=False):
            header[f"qoffset_{axis}"] = value
    header["pixdim"][1:4] *= ratios
    for name in ("srow_x", "srow_y", "srow_z"):
        row = header[name].astype(float)
        header[name] = [*(row[:3] * ratios), row @ [*first, 1]]
    return True
