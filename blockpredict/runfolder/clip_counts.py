"""How many values of each block were clipped, recorded before the block is marked as done."""

import time
import uuid
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.storage.files import append_durably


class ClipCounts:
    """A job's counts. Each writer has its own file, as appends from two hosts may overlap."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._folder = folder.state(plan) / "clipped"
        self._file = self._folder / f"{uuid.uuid4().hex}.bin"
        fields = [(name, "<i8") for name in ("index", "time_ns", "voxels")]
        self._entry = np.dtype([*fields, ("clipped", "<i8", (len(plan.outputs),))])

    def record(self, index: int, voxels: int, clipped: Sequence[int]) -> None:
        """`voxels` are those inside the mask. `clipped` has a count for each output."""
        entry = np.array((index, time.time_ns(), voxels, clipped), self._entry)
        append_durably(self._file, entry.tobytes())

    def read(self) -> NDArray[np.void]:
        """Return the latest entry of each block that has one."""
        kind, files = self._entry, self._folder.glob("*.bin")
        parts = [np.fromfile(file, kind, file.stat().st_size // kind.itemsize) for file in files]
        entries = np.concatenate([np.empty(0, kind), *parts])
        latest_first = entries[entries["time_ns"].argsort()[::-1]]
        return latest_first[np.unique(latest_first["index"], return_index=True)[1]]
