"""What the Python API returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import zarr
from numpy.typing import NDArray

from blockpredict.errors import PlacementError
from blockpredict.outputs.metadata import axis_names, funlib_fault
from blockpredict.outputs.store import StoredLevel, store_of, stored_level
from blockpredict.plans import OutputPlan, Plan
from blockpredict.scheduler.progress import Progress


class _Voxels:
    """A level in a format other than zarr, which is sliced as a zarr array is."""

    def __init__(self, level: StoredLevel) -> None:
        store = level.open(0, keeps_zeros=False)
        store = store[:, 0] if level.plan.ndim == 2 else store
        self._store = store[0] if level.output.is_labels else store
        self.shape, self.dtype = self._store.shape, self._store.dtype.numpy_dtype
        self.ndim = len(self.shape)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        # tensorstore neither clips a slice nor counts from the end.
        parts = list(index) if isinstance(index, tuple) else [index]
        if (gap := next((i for i, p in enumerate(parts) if p is ...), None)) is not None:
            parts[gap : gap + 1] = [slice(None)] * (self.ndim + 1 - len(parts))
        chosen = (range(n)[part] for n, part in zip(self.shape, parts, strict=False))
        own = (slice(r.start, r.stop, r.step) if isinstance(r, range) else r for r in chosen)
        return self._store[tuple(own)].read().result()


@dataclass(frozen=True)
class Output:
    """A finished output."""

    path: str
    """Where it is stored."""
    axes: tuple[str, ...]
    """Such as `("c", "z", "y", "x")`."""
    voxel_size: tuple[float, ...]
    """Exact, for the spatial axes."""
    offset: tuple[float, ...]
    """The corner of the first voxel."""
    units: str | None
    """Those of the voxel size and the offset."""
    clipped: int
    """How many values were outside `range`, in the blocks that this call computed."""
    array_path: str
    """Where `array` is: an OME-Zarr image's finest level, or the zarr that a file is made from."""
    _level: StoredLevel | None = field(default=None, repr=False, compare=False)  # unless zarr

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
            _level=None if store_of(output).is_zarr else stored_level(plan, output, 0),
        )

    @property
    def array(self) -> "zarr.Array[Any] | _Voxels":
        """A read-only `zarr.Array`; for `s3://` and `gs://`, zarr needs s3fs or gcsfs. A
        precomputed volume has an object that takes the same integers and slices."""
        return _Voxels(self._level) if self._level else zarr.open_array(self.array_path, mode="r")

    def as_funlib(self) -> Any:
        """Return a `funlib.persistence.Array`. That library truncates a voxel size of 4.6 to 4, so
        a fractional size or offset raises `PlacementError` instead."""
        import funlib.persistence  # takes a second

        if fault := funlib_fault(self.voxel_size, self.offset):
            raise PlacementError(fault)
        if self._level:
            names = ["c^" if axis == "c" else axis for axis in self.axes]
            place = (tuple(map(int, values)) for values in (self.offset, self.voxel_size))
            units = [self.units or ""] * len(self.offset)
            return funlib.persistence.Array(self.array, *place, names, units)
        return funlib.persistence.open_ds(self.array_path)


@dataclass(frozen=True)
class Result(Sequence[Output]):
    """A complete run: a sequence of its outputs, in the config's order."""

    outputs: tuple[Output, ...]
    """Each `Output`."""
    blocks: int
    """The blocks of all levels, masked ones included."""
    computed: int
    """The blocks that this call did; 0 if the run was complete already."""
    seconds: float
    """How long it took."""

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

    values: dict[str, Any]
    """The values of the `for_each` names that the job uses, and its `step`."""
