"""What the mask was under each block, as the digests of `Mask.block_digests`."""

import io
import uuid

import numpy as np

from blockpredict.errors import StopRunError
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.storage.files import append_durably, replace_file
from blockpredict.volumes.mask import UNREAD, Digests, Mask

_ENTRY = np.dtype([("index", "<u8"), ("digest", "<u8")])
_DISPUTED = 2  # even, so that no mask has it


class MaskRecord:
    """The digests of a run. Planning stores those that it had time for, and workers the others.

    Each worker has a file of its own, since appends from two hosts may overlap.
    """

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._plan, self._folder = plan, folder.state(plan) / "mask"
        self._planned_file = self._folder / "planned.npy"
        self._own_file = self._folder / f"{uuid.uuid4().hex}.bin"

    def start(self, digests: Digests) -> None:
        """Store the digests that planning has found."""
        self._folder.mkdir(parents=True, exist_ok=True)
        packed = io.BytesIO()
        np.save(packed, digests)
        replace_file(self._planned_file, packed.getvalue(), durable=True)

    def replace(self, digests: Digests) -> None:
        """Store the digests of an edited mask, in place of all that is known."""
        self.start(digests)
        for file in self._folder.glob("*.bin"):
            file.unlink()

    def planned(self) -> Digests | None:
        """Return the digests from planning, or None if their file is missing or damaged."""
        try:
            digests: Digests = np.load(self._planned_file, mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return None
        return digests if digests.shape == (len(self._plan.grid()),) else None

    def known(self) -> Digests:
        """Return those from planning and workers. A block that saw two masks matches neither."""
        planned = self.planned()
        digests = np.full(len(self._plan.grid()), UNREAD, np.uint64)
        if planned is not None:
            digests[:] = planned
        files = self._folder.glob("*.bin")
        parts = [np.fromfile(f, _ENTRY, f.stat().st_size // _ENTRY.itemsize) for f in files]
        entries = np.concatenate([np.empty(0, _ENTRY), *parts])
        entries = entries[(entries["digest"] != UNREAD) & (entries["index"] < len(digests))]
        digests[entries["index"]] = entries["digest"]
        digests[entries["index"][digests[entries["index"]] != entries["digest"]]] = _DISPUTED
        return digests

    def check_block(self, mask: Mask, index: int) -> None:
        """Check a block's mask against the planned one, or record it if there is none."""
        plan, planned = self._plan, self.planned()
        digest = mask.block_digests(plan.grid().roi(index) + plan.corner, plan.block_shape).item()
        if planned is None or planned[index] == UNREAD:
            self._append(index, digest)
        elif planned[index] != digest:
            raise StopRunError(
                f"The mask has changed in {plan.describe_block(index)} since the run was "
                "planned. Restore it to resume, or start again with --overwrite."
            )

    def _append(self, index: int, digest: int) -> None:
        append_durably(self._own_file, np.array((index, digest), _ENTRY).tobytes())
