"""What the Python API returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import zarr

from blockpredict.errors import PlacementError
from blockpredict.outputs.metadata import axis_names, funlib_fault
from blockpredict.plans import OutputPlan, Plan
from blockpredict.scheduler.progress import Progress


@dataclass(frozen=True)
class Output:
    """A finished output. `array` is an OME-Zarr image's finest level, or an export's blocks."""

    path: str
    axes: tuple[str, ...]
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]  # of the first voxel's corner, in `units`
    units: str | None
    clipped: int  # values outside `range`, in the blocks that this call computed
    array_path: str

    @classmethod
    def of(cls, plan: Plan, output: OutputPlan, clipped: int) -> "Output":
        return cls(
            path=output.path,
            axes=tuple(axis_names(plan, output)),
            voxel_size=plan.voxel_size[-plan.ndim :],
            offset=plan.offset[-plan.ndim :],
            units=plan.units,
            clipped=clipped,
            array_path=output.array_path(),
        )

    @property
    def array(self) -> "zarr.Array[Any]":
        """The array, read-only. For s3:// and gs://, zarr needs s3fs or gcsfs."""
        return zarr.open_array(self.array_path, mode="r")

    def as_funlib(self) -> Any:
        """Return a `funlib.persistence.Array`. Raises `PlacementError` rather than truncate."""
        import funlib.persistence  # takes a second

        if fault := funlib_fault(self.voxel_size, self.offset):
            raise PlacementError(fault)
        return funlib.persistence.open_ds(self.array_path)


@dataclass(frozen=True)
class Result(Sequence[Output]):
    """A complete run: a sequence of its outputs, in the config's order."""

    outputs: tuple[Output, ...]
    blocks: int  # of all levels, masked ones included
    computed: int  # by this call; 0 if the run was complete already
    seconds: float

    @classmethod
    def of(cls, plan: Plan, ended: Progress) -> "Result":
        outputs = (Output.of(plan, each, ended.clipped(i)) for i, each in enumerate(plan.outputs))
        return cls(tuple(outputs), ended.total, ended.computed, ended.elapsed)

    @overload
    def __getitem__(self, index: int) -> Output: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Output, ...]: ...

    def __getitem__(self, index: int | slice) -> Output | tuple[Output, ...]:
        return self.outputs[index]

    def __len__(self) -> int:
        return len(self.outputs)


@dataclass(frozen=True)
class JobResult(Result):
    """The result of one job of a config with `for_each` or `steps`."""

    values: dict[str, Any]  # of the names that it uses, and its `step`
