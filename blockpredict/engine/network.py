"""The model on a device, in a precision: normalised tiles in, activated float32 tiles out."""

import contextlib
import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from blockpredict.config.user_code import exit_as_error
from blockpredict.engine.agreement import disagreement, is_within_jitter, scale_of, tolerance
from blockpredict.engine.inference import Head, NetworkSpec
from blockpredict.engine.kernels.choices import fastest
from blockpredict.engine.kernels.compiling import compiled
from blockpredict.engine.kernels.int8_layers import Int8Layers
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.engine.kernels.timing import seconds_for
from blockpredict.engine.kernels.tuned_layers import TunedLayers
from blockpredict.engine.torch_flags import rounding_as
from blockpredict.errors import StopRunError, describe
from blockpredict.geometry.tiling import MODEST_FOOTPRINT
from blockpredict.machine.devices import check_int8_device
from blockpredict.models.attributes import move_attributes
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.results import select_result

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": functools.partial(torch.softmax, dim=1),
}
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_MOST_WARM_UP_FLOPS = 2e10  # on a CPU, where a much larger pass takes seconds
_FLOAT_BUFFERS = (torch.nn.modules.batchnorm._NormBase,)
_CPU_BATCH_PIXELS = 2**17  # the maps of more images at once would not stay in its cache
_TIMED_FROM = 2**20  # voxels in a pass: a GPU's time for fewer says little


@dataclass
class Trust:
    """What the self-checks have shown of a network so far, in any job."""

    model: bool = False  # overlapping tiles agree
    passes: Counter[tuple[int, ...]] = field(default_factory=Counter)  # by batch and tile shape
    shapes: set[tuple[int, ...]] = field(default_factory=set)  # whose kernels are right
    swept_values: float = 0  # in the largest tensor of a sweep that has passed
    is_timed: bool = False  # nothing is checked, since that would spoil a timing


class Network:
    """Runs a loaded model, or an ensemble, in the fastest layout and dtype that it accepts.

    Tensors are (tile, channel, z, y, x), for a 2D model too. The network moves and changes `model`,
    so the caller must not use that again.
    """

    @exit_as_error()
    def __init__(self, spec: NetworkSpec, model: LoadedModel, device: torch.device) -> None:
        self.spec, self.device, self._batch_size = spec, device, model.batch_size
        if spec.precision == "int8":
            check_int8_device(device.type)
        model.calibrate(spec.model.statistics)
        if spec.model.needs_plain_layout:  # some channels of one sample are contiguous, of two not
            self._batch_size = self._batch_size or 1
        self.trust = Trust()
        self.tolerance = tolerance(spec.precision, device.type)
        self._can_cast = "cast" in model.abilities
        self._int8 = Int8Layers(spec.calibration) if spec.precision == "int8" else None
        self._half = _HALVES.get(spec.precision)
        self._casts_weights = self._channels_last = self._layout_is_tried = False
        self._tuned_layers, self._tuned = TunedLayers(spec.precision), False
        self._layout_is_timed = device.type != "cuda" or spec.compile
        self._modules: list[torch.nn.Module] = []
        self._members: Sequence[Callable[..., Any]] = []
        # The least error scale of each output: a quiet tile has the errors of larger values.
        self.least_scales = [0.0] * len(spec.heads)
        members = [member.to(device) for member in model.members]
        try:
            self._warm_up(members, model.normalizes)
        except Exception:
            # Only now, since a model that runs may be keeping some on the CPU on purpose.
            if not sum(move_attributes(member, device) for member in members):
                raise
            self._warm_up(members, model.normalizes)
        if spec.compile:
            self._members = [compiled(member) for member in self._modules]

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Bypass `torch.compile`, which is not worth it for a single pass in a new shape."""
        members, self._members = self._members, self._modules
        try:
            yield
        finally:
            self._members = members

    @contextlib.contextmanager
    def tuned(self) -> Iterator[None]:
        """Use the algorithms that were timed fastest. Checks run outside this, on plain ones."""
        self._tuned = True
        try:
            yield
        finally:
            self._tuned = False

    @property
    def takes_batches(self) -> bool:
        return self._batch_size != 1

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run one pass. Return each output's activated channels, averaged over the ensemble."""
        tiles, _, *shape = inputs[0].shape
        if self.spec.model.ndim == 2:
            inputs = [x.movedim(2, 1).flatten(0, 1) for x in inputs]
        with rounding_as(self.spec.precision):
            if self._tuned and not self._layout_is_timed and inputs[0].numel() >= _TIMED_FROM:
                self._time_layouts(inputs)
            results = self._in_any_layout(inputs)
        if self.spec.model.ndim == 2:
            results = [r.unflatten(0, (tiles, shape[0])).movedim(1, 2) for r in results]
        planned = [axis.output_size(n) for axis, n in zip(self.spec.model.axes, shape, strict=True)]
        if list(results[0].shape[2:]) != planned:
            raise StopRunError(
                f"For a tile of {shape} the model gave {list(results[0].shape[2:])}, but the plan "
                f"expects {planned}. Set model.input_shape to the shape that it was trained on, "
                "and model.overlap to 0 to run on that shape alone."
            )
        return results

    def noise(self, shape: Sequence[int], tiles: int = 1) -> list[Tensor]:
        """Return harmless input, on which no sound model on a sound device fails."""
        generator = torch.Generator().manual_seed(0)
        sizes = [(tiles, channels, *shape) for channels in self.spec.input_channels]
        return [(torch.rand(n, generator=generator) / 2 + 0.25).to(self.device) for n in sizes]

    def _in_any_layout(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run a pass, and switch to the contiguous layout if the model rejects channels-last.

        A `.view` that rejects it may have passed on the small tile of the warm-up.
        """
        try:
            # Copies, since a model may change its input in place before it fails.
            results = self._in_batches(
                inputs if self._layout_is_tried else [x.clone() for x in inputs]
            )
        except Exception as error:
            may_be_layout = not self._layout_is_tried or "view size is not compatible" in str(error)
            if not (self._channels_last and may_be_layout):
                raise
        else:
            self._layout_is_tried = True
            return results
        self._set_layout(channels_last=False)
        try:
            return self._in_any_layout(inputs)
        except Exception:
            if not self._layout_is_tried:  # the cause was another, such as a lack of memory
                self._set_layout(channels_last=True)
            raise

    def _set_layout(self, channels_last: bool) -> None:
        self._channels_last = channels_last
        with torch.inference_mode(False):
            for member in self._modules:
                self._lay_out(member)

    def _time_layouts(self, inputs: Sequence[Tensor]) -> None:
        """Keep channels-last only if it is faster. InstanceNorm, for one, converts back from it."""

        def seconds(layout: str) -> float:
            self._set_layout(layout == "last")
            # A model may change its input in place.
            return seconds_for(
                lambda: self._in_any_layout([x.clone() for x in inputs]), self.device
            )

        if self._channels_last:
            layers = [
                (type(m).__name__, [p.shape for p in m.parameters(False)])
                for m in self._modules[0].modules()
            ]
            work = repr((layers, self.spec.precision))
            chosen = "last"  # stays if memory runs out, so that the next pass is timed again
            try:
                chosen = fastest(work, self.device, ["first", "last"], seconds)
            finally:
                self._set_layout(chosen == "last")
        self._layout_is_timed = True

    def _in_batches(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the samples in batches of the size that the model requires, if it has one."""
        size, count = self._batch_size, len(inputs[0])
        if size is None and self.device.type == "cpu" and self.spec.model.ndim == 2:
            most = max(1, _CPU_BATCH_PIXELS // inputs[0][0, 0].numel())
            if count > most:
                parts = list(map(self._forward, zip(*(x.split(most) for x in inputs), strict=True)))
                return [torch.cat(part) for part in zip(*parts, strict=True)]
        if size in (None, count):
            return self._forward(inputs)
        assert size
        # The last sample fills up the last batch.
        picks = torch.arange(math.ceil(count / size) * size).clamp(max=count - 1).split(size)
        parts = [self._forward([x[pick] for x in inputs]) for pick in picks]
        return [torch.cat(part)[:count] for part in zip(*parts, strict=True)]

    def _forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        ndim, count = self.spec.model.ndim, len(inputs[0])
        layout = _channels_last(ndim) if self._channels_last else torch.contiguous_format
        dtype = self._half if self._casts_weights else None
        totals: list[Tensor] = []
        for member in self._members:
            # A model may change its input in place.
            fed = [
                x.to(dtype=dtype, memory_format=layout, copy=len(self._members) > 1) for x in inputs
            ]
            with self._kernels(), exit_as_error():
                result = member(*(x.contiguous(memory_format=layout) for x in fed))
            parts = [activated(result, head, count, ndim) for head in self.spec.heads]
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts
        return [t / len(self._members) for t in totals] if len(self._members) > 1 else totals

    @contextlib.contextmanager
    def _kernels(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._half and not self._casts_weights:
                stack.enter_context(torch.autocast(self.device.type, self._half))
            if self._members is self._modules and self.device.type == "cpu":
                is_tuned = self._tuned and self._channels_last and not self._int8
                stack.enter_context(
                    self._tuned_layers if is_tuned else fast_convolutions(self.device)
                )
                if self._int8:
                    stack.enter_context(self._int8.applied(self._channels_last))
            yield

    def _warm_up(self, members: list[torch.nn.Module], takes_raw_values: bool) -> None:
        """Choose the fastest dtype and layout in which the model runs on a small tile."""
        shape = [min(a.size_for(2 * a.output_step), a.largest_size) for a in self.spec.model.axes]
        shape[0] = shape[0] if self.spec.model.ndim == 3 else 1
        # Raw values would lose digits in 16 bits, before the model has normalised them.
        casts = [True, False] if self._half and not takes_raw_values else [False]
        # torch's channels-last GroupNorm loses digits on a CPU, and only a model that is not local
        # has one. Ours can't take its place in TorchScript or in compiled code.
        strict = self.device.type == "cpu" and not self._half and self.spec.model.inexact
        scripted = (isinstance(m, torch.jit.ScriptModule) for own in members for m in own.modules())
        loses_digits = strict and (self.spec.compile or any(scripted))
        is_free = self._can_cast and not (loses_digits or self.spec.model.needs_plain_layout)
        layouts = [True, False] if is_free else [False]
        if self._warm_up_is_wasteful(shape):
            self._channels_last, self._batch_size = layouts[0], self._batch_size or 1
            self._members = self._modules = [self._prepared(m) for m in members]
            return
        self._layout_is_tried = True
        for self._casts_weights in casts:
            for self._channels_last in layouts:
                try:
                    self._members = self._modules = [self._prepared(m) for m in members]
                    results = self(self.noise(shape))
                except Exception as error:
                    if self._casts_weights or self._channels_last:
                        continue
                    if self._half and isinstance(error, TypeError | NotImplementedError):
                        raise StopRunError(
                            f"The model fails in 16 bits: {describe(error)}\n"
                            "Set model.precision to tf32, and start again with --overwrite."
                        ) from error
                    raise
                else:
                    if self._half or self.device.type != "cpu":
                        self.least_scales = [scale_of(result) for result in results]
                    self._check_batches(shape, results[0])
                    return

    def _warm_up_is_wasteful(self, shape: Sequence[int]) -> bool:
        """Whether it is slow, and would only choose the layout, which the first pass can do."""
        model = self.spec.model
        may_batch = model.ndim == 2 or all(axis.is_fixed for axis in model.axes)
        if self.device.type != "cpu" or self._half or self.spec.compile or may_batch:
            return False
        return bool(model.cost.flops(shape) > _MOST_WARM_UP_FLOPS)

    def _prepared(self, member: torch.nn.Module) -> torch.nn.Module:
        if self._casts_weights:
            member = _cast(member, self._half)
        self._lay_out(member)
        return member

    def _lay_out(self, member: torch.nn.Module) -> None:
        for weight in member.parameters():
            if weight.ndim in (4, 5):
                layout = _channels_last(weight.ndim - 2)
                weight.data = weight.data.contiguous(
                    memory_format=layout if self._channels_last else torch.contiguous_format
                )

    def _check_batches(self, shape: Sequence[int], alone: Tensor) -> None:
        """Allow batches only if a sample's result does not depend on the others in its batch."""
        model = self.spec.model
        batched = model.ndim == 2 or all(axis.is_fixed for axis in model.axes)
        if self._batch_size is not None:
            return
        large = model.ndim == 3 and 2 * model.cost.footprint(shape) > MODEST_FOOTPRINT
        if not batched or (large and self.device.type == "cpu"):
            self._batch_size = 1
            return
        try:
            inputs = self.noise(shape)
            twice = self([torch.cat([x, x]) for x in inputs])
            mixed = self([torch.cat([x, 40 * (x.flip(-1) - 0.5)]) for x in inputs])
            # One shape means the same kernels, so these differ no more than repeats of one do.
            alike = all(torch.equal(a[:1], b[:1]) for a, b in zip(twice, mixed, strict=True))
            if not alike and self.device.type != "cpu":
                repeats = [self([torch.cat([x, x]) for x in inputs]) for _ in range(2)]
                alike = all(map(is_within_jitter, twice, mixed, *repeats))
            alike = alike and disagreement(twice[0][1:], alone, self.tolerance) is None
        except Exception:
            alike = False
        self._batch_size = None if alike else 1


def _cast(member: torch.nn.Module, dtype: torch.dtype | None) -> torch.nn.Module:
    """Return a copy in `dtype`. The original is kept, in case autocast is needed instead.

    Layers with running statistics stay as they are, since those would lose too many digits.
    """
    twin = copy.deepcopy(member)
    for layer in twin.modules():
        if not isinstance(layer, _FLOAT_BUFFERS):
            layer._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse=False)
    return twin


def _channels_last(ndim: int) -> torch.memory_format:
    return torch.channels_last_3d if ndim == 3 else torch.channels_last


def activated(result: Any, head: Head, count: int, ndim: int) -> Tensor:
    """Return one output's channels of a model's result, activated and in float32."""
    raw = select_result(result, head.select)
    raw = raw.reshape(count, -1, *raw.shape[-ndim:]).float()
    values = raw
    if head.activation != "none":
        # Plus 0 times the logits, so that a sigmoid can't hide an infinity.
        values = _ACTIVATIONS[head.activation](raw).add_(raw, alpha=0)
    first, count = head.channels[0], len(head.channels)
    if head.channels == tuple(range(first, first + count)):
        return values[:, first : first + count]
    return values[:, list(head.channels)]
