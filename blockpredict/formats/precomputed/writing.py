"""A neuroglancer precomputed volume: its `info`, its scales, and the record of its run."""

import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from blockpredict.formats.metadata.precomputed import TRANSLATION
from blockpredict.geometry.blocks import Flags, ceil_div
from blockpredict.geometry.units import convert, exact
from blockpredict.outputs.existing import LEVEL_NAME, names_in
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder, writing_context
from blockpredict.storage.kvstores import kvstore_spec

DTYPES = ("uint8", "uint16", "uint32", "uint64", "float32")
_RECORD = ".blockpredict.json"
_EARLIER_INFO = f"{_RECORD}.info"  # with the keys of other tools, while there is no `info`
# Other tools compress the files afterwards.
_CHUNK_NAME = re.compile("_".join([r"(-?\d+)--?\d+"] * 3) + r"(?:\.gz|\.br)?")
_PACKED_LABELS = {
    "encoding": "compressed_segmentation",
    "compressed_segmentation_block_size": [8, 8, 8],
}


def translation(plan: Plan) -> list[Fraction]:
    """Return the part of the corner that the format can't hold, in finest voxels as z, y, x.

    OME-Zarr puts a voxel's centre on the origin, and so the corner half a voxel before it. That
    voxel may be the input's, and a whole fraction of ours.
    """
    found = []
    for corner, size in zip(plan.offset, plan.voxel_size, strict=True):
        place = exact(corner) / exact(size)
        rest = place - math.ceil(place)
        parts = round(-1 / (2 * rest)) if rest < -1e-3 else 0
        is_half = parts and abs(rest + Fraction(1, 2 * parts)) < 1e-6
        found.append(rest if is_half else Fraction(0))
    return found


def voxel_offset(plan: Plan, level: int) -> list[Fraction]:
    """Return a level's corner in its own voxels, as z, y, x. The format needs whole numbers."""
    sizes = plan.levels[level].voxel_size
    rows = zip(plan.offset, translation(plan), plan.voxel_size, sizes, strict=True)
    return [(exact(at) - rest * exact(finest)) / exact(size) for at, rest, finest, size in rows]


class PrecomputedVolume:
    """The folder that an output is exported to. Readers can open it only once it has its `info`."""

    def __init__(self, plan: Plan, output: OutputPlan) -> None:
        self.plan, self.output, self.path = plan, output, Path(output.path)
        self.info_file = self.path / "info"
        self._record = {"run_id": plan.run_id, "output": plan.outputs.index(output)}

    def info(self) -> dict[str, Any]:
        channels, plan = self.output.stored_channels, self.plan
        rows = zip(translation(plan), plan.voxel_size, strict=True)
        moved = [convert(float(rest * exact(size)), plan.units, "nm") for rest, size in rows]
        return {
            "@type": "neuroglancer_multiscale_volume",
            "type": "segmentation" if self.output.is_labels else "image",
            "data_type": self.output.dtype,
            "num_channels": channels[0] if channels else 1,
            "scales": [self._scale(level) for level in range(self.output.levels)],
            **({TRANSLATION: moved[::-1]} if any(moved) else {}),
        }

    def _scale(self, level: int) -> dict[str, Any]:
        plan, own = self.plan, self.plan.levels[level]
        is_packed = self.output.dtype in ("uint32", "uint64")  # the encoding takes no others
        return {
            "key": f"s{level}",
            "size": list(own.shape[::-1]),
            "voxel_offset": [round(n) for n in voxel_offset(plan, level)[::-1]],
            "resolution": [convert(size, plan.units, "nm") for size in own.voxel_size[::-1]],
            "chunk_sizes": [list(self.output.chunks[::-1])],
            **(_PACKED_LABELS if is_packed else {"encoding": "raw"}),
        }

    def open_scale(self, level: int) -> ts.TensorStore:
        """Open a level as c, z, y, x from 0, without reading or writing `info`."""
        info, scale = self.info(), self._scale(level)
        scale["chunk_size"] = scale.pop("chunk_sizes")[0]
        spec = {
            "driver": "neuroglancer_precomputed",
            "kvstore": kvstore_spec(str(self.path)),
            "multiscale_metadata": {k: info[k] for k in ("type", "data_type", "num_channels")},
            "scale_metadata": scale,
            "store_data_equal_to_fill_value": True,  # some readers fail at a missing chunk
        }
        store = ts.open(spec, open=True, assume_metadata=True, context=writing_context()).result()
        return store.T.translate_to[0]

    def is_ours(self, path: str | None = None) -> bool:
        """Whether this run wrote it, or the volume at another path."""
        return self._read(_RECORD, path) == self._record

    def is_of_a_run(self) -> bool:
        """Whether any run of blockpredict wrote it, and so its scales may be deleted."""
        return self._read(_RECORD) is not None

    def is_empty(self) -> bool:
        return all(name.startswith(_RECORD) for name in names_in(str(self.path)))

    def has_our_info(self) -> bool:
        """Whether `info` says all that we wrote. Other tools may have added keys and scales."""
        return self.is_ours() and _includes(self._read("info"), self.info())

    def has_chunks(self, level: int) -> bool:
        return self.is_ours() and any(map(_CHUNK_NAME.fullmatch, self._names_in_scale(level)))

    def stored_chunks(self, level: int) -> Flags:
        """Return which chunks of a scale have a file, as z, y, x."""
        return self.chunks_named(level, self._names_in_scale(level))

    def chunks_named(self, level: int, names: Iterable[str]) -> Flags:
        """Return which chunks of a scale are in files of these names, as z, y, x."""
        sides, offset = self.output.chunks, self._scale(level)["voxel_offset"][::-1]
        named = np.zeros(tuple(map(ceil_div, self.plan.levels[level].shape, sides)), bool)
        matches = filter(None, map(_CHUNK_NAME.fullmatch, names))
        corners = np.fromiter((tuple(map(int, m.groups()[::-1])) for m in matches), (np.int64, 3))
        cells, rest = np.divmod(corners - offset, sides)
        named[*cells[((rest == 0) & (cells >= 0) & (cells < named.shape)).all(1)].T] = True
        return named

    def _names_in_scale(self, level: int) -> Iterator[str]:
        with suppress(FileNotFoundError), os.scandir(self.path / f"s{level}") as entries:
            yield from (entry.name for entry in entries)

    def start(self) -> None:
        """Delete `info`, and the scales of another run. The caller holds the locks."""
        if self.has_our_info():
            self.info_file.replace(self.path / _EARLIER_INFO)
        elif self.is_of_a_run():
            self.info_file.unlink(missing_ok=True)
        if self.is_ours():
            return
        (self.path / _EARLIER_INFO).unlink(missing_ok=True)
        if self.is_of_a_run():
            for name in filter(LEVEL_NAME.fullmatch, names_in(str(self.path))):
                shutil.rmtree(self.path / name)
        Folder(str(self.path)).write_json(_RECORD, self._record)

    def write_info(self) -> None:
        """Write `info`, with the keys that others had added. Their scales would be stale."""
        info = self._read(_EARLIER_INFO) or self.info()
        del info["scales"][self.output.levels :]
        Folder(str(self.path)).write_json("info", info)

    def _read(self, name: str, path: str | None = None) -> dict[str, Any] | None:
        try:
            return Folder(path or str(self.path)).read_json(name)
        except ValueError:  # damaged, or not a folder
            return None


def _includes(found: Any, own: Any) -> bool:
    if isinstance(own, dict):
        return isinstance(found, dict) and all(_includes(found.get(k), v) for k, v in own.items())
    if isinstance(own, list):
        is_long_enough = isinstance(found, list) and len(found) >= len(own)
        return is_long_enough and all(map(_includes, found, own))
    return bool(found == own)
