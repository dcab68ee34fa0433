"""What is measured on a model's passes over sample tiles. This module does not import torch."""

import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Measured = dict[str, NDArray[Any]]  # of one member. Each kind of measurement has its own names.


@dataclass(frozen=True)
class Calibration:
    """The measurements for one time point. For one model, equal samples give equal ones."""

    sample: str  # a hash of the tiles
    members: tuple[Measured, ...] = field(compare=False)

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {"sample": self.sample, "members": len(self.members)}
        for number, member in enumerate(self.members):
            arrays |= {f"{number}/{name}": values for name, values in member.items()}
        np.savez(packed := io.BytesIO(), **arrays)
        return packed.getvalue()

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Calibration":
        with np.load(io.BytesIO(packed)) as stored:
            arrays = dict(stored)
        sample = str(arrays.pop("sample"))
        members = tuple(Measured() for _ in range(int(arrays.pop("members"))))
        for key, values in arrays.items():
            number, _, name = key.partition("/")
            members[int(number)][name] = values
        return cls(sample, members)
