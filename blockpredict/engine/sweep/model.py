"""A captured model on its device, ready to sweep columns."""

import contextlib
import copy
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.inference import Inference
from blockpredict.engine.kernels.int8_layers import Int8Layers
from blockpredict.engine.network import activated
from blockpredict.engine.sweep.blank_volume import Blank, BlankVolume
from blockpredict.engine.sweep.boxes import Box
from blockpredict.engine.sweep.calls import Caller
from blockpredict.engine.sweep.columns import ColumnCutter
from blockpredict.engine.sweep.layers import layers_of
from blockpredict.engine.sweep.occupancy import Occupancy
from blockpredict.engine.sweep.operations import operation_of
from blockpredict.engine.sweep.reading import InputSlabs, InputStream
from blockpredict.engine.sweep.rows import Sweep
from blockpredict.engine.sweep.schedule import Schedule
from blockpredict.engine.torch_flags import rounding_as
from blockpredict.models.tracing.graph import Graph, Node

PartialResult = tuple[Roi, Sequence[Tensor]]  # as `TakePartial` takes it

_BLANK_VOLUMES_KEPT = 4
# For each voxel. A lighter model takes too little time beside the search for blank space.
_LEAST_FLOPS_FOR_BLANK = 500


class SweptModel:
    """Computes the activated outputs of a column, averaged over the ensemble, part by part."""

    def __init__(
        self, inference: Inference, graph: Graph, feeder: Feeder, device: torch.device
    ) -> None:
        self._inference, self._feeder, self._device = inference, feeder, device
        self._spec, self._inputs = inference.network_spec, list(graph.inputs)
        self._graph, self._layers = graph, (layers := layers_of(graph))
        self._readers = sum(layer.first.kind == "input" for layer in layers)
        precision = self._spec.precision
        int8 = Int8Layers(self._spec.calibration) if precision == "int8" else None
        self._operations = {k: operation_of(k, device, precision, int8) for k in layers[:-1]}
        self.cutter = ColumnCutter(inference, graph, layers, on_cpu=device.type == "cpu")
        self._skips_blank = inference.model.cost.flops_per_voxel >= _LEAST_FLOPS_FOR_BLANK
        self._blank_volumes: dict[Blank, BlankVolume] = {}  # of all jobs, the last used last

    def for_job(self, inference: Inference, feeder: Feeder) -> "SweptModel":
        """Return the same prepared layers, for other volumes."""
        other = copy.copy(self)
        other._inference, other._feeder = inference, feeder
        other.cutter = ColumnCutter(
            inference, self._graph, self._layers, self._device.type == "cpu"
        )
        return other

    @contextlib.contextmanager
    def computing_all(self) -> Iterator[None]:
        """Have a sweep that is under way compute its blank space too."""
        skips, self._skips_blank = self._skips_blank, False
        try:
            yield
        finally:
            self._skips_blank = skips

    def input_of(self, schedule: Schedule) -> InputSlabs:
        return InputSlabs(self._inference, self._feeder, schedule.input_box, schedule.axis)

    def sweep(
        self, schedule: Schedule, first: RawInput | None, before_step: Callable[[], None]
    ) -> Generator[PartialResult, None, None]:
        """Yield a column's parts in order. `first` is its first slab of input, if that is read."""
        caller = Caller(self._operations, schedule.sizes, self._device)
        volume_for = functools.partial(self._blank_volume, caller, schedule)
        occupancy = Occupancy(schedule, self._unpadded(), volume_for)

        def scan(box: Box, inputs: Sequence[Tensor]) -> None:
            if self._skips_blank:
                occupancy.scan(box, inputs)

        with ThreadPoolExecutor(1, "sweep-input") as thread:
            stream = InputStream(self.input_of(schedule), first, self._readers, thread, scan)

            def read(node: Node, box: Box) -> Tensor:
                rows = stream.take(self._inputs.index(node), box)
                return rows if self._spec.model.ndim == 3 else rows[0].movedim(1, 0)

            sweep = Sweep(schedule, caller, read, occupancy.split)
            for step in schedule.steps:
                before_step()
                with rounding_as(self._spec.precision):
                    new = sweep.advance(step)
                if new:
                    yield self.cutter.roi_of(new[0]), self._outputs(new[1])

    def _unpadded(self) -> Box:
        """Return the box of the padded input around which it has one value."""
        inference = self._inference
        if any(feed.pad != "zeros" for feed in inference.inputs):  # those repeat the volume's own
            return tuple((0, size) for size in self.cutter.sizes[self._layers[0].last])
        axes = zip(inference.model.axes, inference.input_shape, strict=True)
        return tuple((axis.pad, axis.pad + length) for axis, length in axes)

    def _blank_volume(self, caller: Caller, schedule: Schedule, blank: Blank) -> BlankVolume:
        """Return the results for a blank input. They serve every job with a volume of its shape."""
        kept = self._blank_volumes
        if blank not in kept:
            kept[blank] = BlankVolume(blank, self._layers, self._inputs, caller, schedule.calls)
        kept[blank] = kept.pop(blank)
        if len(kept) > _BLANK_VOLUMES_KEPT:
            del kept[next(iter(kept))]
        return kept[blank]

    def _outputs(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Return (channel, z, y, x) for each output, from the results of all members in turn."""
        heads, ndim, outputs = self._spec.heads, self._spec.model.ndim, []
        for index, head in enumerate(heads):
            first, *others = (
                activated([raw], replace(head, select=0), len(raw), ndim)
                for raw in results[index :: len(heads)]
            )
            mean = sum(others, first) / (1 + len(others)) if others else first
            outputs.append(mean[0] if ndim == 3 else mean.movedim(0, 1))
        return outputs
