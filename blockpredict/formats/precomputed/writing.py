"""A neuroglancer precomputed volume: its `info`, its scales, and the record of its run."""

import math
import shutil
from fractions import Fraction
from pathlib import Path
from typing import Any

import tensorstore as ts

from blockpredict.formats.metadata.precomputed import TRANSLATION
from blockpredict.geometry.units import convert, exact
from blockpredict.outputs.existing import LEVEL_NAME, names_in
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder, writing_context
from blockpredict.storage.kvstores import kvstore_spec

DTYPES = ("uint8", "uint16", "uint32", "uint64", "float32")
_RECORD = ".blockpredict.json"
_EARLIER_INFO = f"{_RECORD}.info"  # with the keys of other tools, while there is no `info`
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

    def __init__(self, plan: Plan, output: OutputPlan, path: str) -> None:
        self._plan, self._output, self.path = plan, output, Path(path)
        self.info_file = self.path / "info"
        self._record = {"run_id": plan.run_id, "output": plan.outputs.index(output)}

    def info(self) -> dict[str, Any]:
        channels, plan = self._output.stored_channels, self._plan
        rows = zip(translation(plan), plan.voxel_size, strict=True)
        moved = [convert(float(rest * exact(size)), plan.units, "nm") for rest, size in rows]
        return {
            "@type": "neuroglancer_multiscale_volume",
            "type": "segmentation" if self._output.is_labels else "image",
            "data_type": self._output.dtype,
            "num_channels": channels[0] if channels else 1,
            "scales": [self._scale(level) for level in range(self._output.levels)],
            **({TRANSLATION: moved[::-1]} if any(moved) else {}),
        }

    def _scale(self, level: int) -> dict[str, Any]:
        plan, own = self._plan, self._plan.levels[level]
        is_packed = self._output.dtype in ("uint32", "uint64")  # the encoding takes no others
        return {
            "key": f"s{level}",
            "size": list(own.shape[::-1]),
            "voxel_offset": [round(n) for n in voxel_offset(plan, level)[::-1]],
            "resolution": [convert(size, plan.units, "nm") for size in own.voxel_size[::-1]],
            "chunk_sizes": [list(self._output.chunks[::-1])],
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

    def is_ours(self) -> bool:
        return self._read(_RECORD) == self._record

    def is_of_a_run(self) -> bool:
        """Whether any run of blockpredict wrote it, and so its scales may be deleted."""
        return self._read(_RECORD) is not None

    def is_empty(self) -> bool:
        return all(name.startswith(_RECORD) for name in names_in(str(self.path)))

    def has_our_info(self) -> bool:
        """Whether `info` says all that we wrote. Other tools may have added keys and scales."""
        return self.is_ours() and _includes(self._read("info"), self.info())

    def has_chunks(self, level: int) -> bool:
        return self.is_ours() and any((self.path / f"s{level}").glob("*-*_*-*_*-*"))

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
        del info["scales"][self._output.levels :]
        Folder(str(self.path)).write_json("info", info)

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            return Folder(str(self.path)).read_json(name)
        except ValueError:  # damaged, or not a folder
            return None


def _includes(found: Any, own: Any) -> bool:
    if isinstance(own, dict):
        return isinstance(found, dict) and all(_includes(found.get(k), v) for k, v in own.items())
    if isinstance(own, list):
        is_long_enough = isinstance(found, list) and len(found) >= len(own)
        return is_long_enough and all(map(_includes, found, own))
    return bool(found == own)
