"""A job's inputs, mask and outputs as viewer layers: read lazily, and placed in one space."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import Config, VolumeConfig, key_of
from blockpredict.geometry.blocks import Triple, ceil_div, triple
from blockpredict.geometry.units import convert
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.outputs.reading import open_to_read
from blockpredict.plans import Floats, OutputPlan
from blockpredict.stages.job_record import JobRecord
from blockpredict.volumes.pyramid import other_levels
from blockpredict.volumes.resampled import ResampledVolume
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

Read = Callable[[Roi], NDArray[Any]]  # returns c, z, y, x
_CONTRAST_SAMPLE = (1, 256, 256)


@dataclass(frozen=True)
class ViewerLayer:
    """One volume for the viewer to show, with a read function for each pyramid level."""

    name: str
    kind: Literal["input", "mask", "values", "classes"]
    shape: Triple
    channels: int
    dtype: str
    voxel_size: Floats
    offset: Floats  # both in the first input's units
    levels: dict[Triple, Read]  # keyed by the level's downsampling factors
    window: tuple[float, float] = (0, 1)
    channel_names: tuple[str, ...] = ()
    meshes: str | None = None  # the folder that has them


def source_layers(config: Config, sources: Sources) -> Iterator[ViewerLayer]:
    """Yield a layer for each input, and one for the mask."""
    first = sources.inputs[0].info.as_given
    for fed, setting in zip(sources.inputs, config.input, strict=True):
        volume = fed.given if isinstance(fed, ResampledVolume) else fed
        layer = _placed(volume, setting, first)
        whole = Roi((0, 0, 0), layer.shape)
        window = (0, 255) if layer.dtype == "uint8" else _contrast(volume.read, whole)
        yield replace(layer, window=window)
    if sources.mask and config.mask:
        yield replace(_placed(sources.mask, config.mask, first), kind="mask")


def further_layer(volume: Volume, setting: VolumeConfig, first: VolumeInfo) -> ViewerLayer:
    """Make a layer of any volume. Integers of 32 bits or more are taken for labels."""
    layer = _placed(volume, setting, first)
    if volume.dtype.kind in "iu" and volume.dtype.itemsize >= 4 and layer.channels == 1:
        return replace(layer, kind="classes")
    return replace(layer, window=_contrast(volume.read, Roi((0, 0, 0), layer.shape)))


def _placed(volume: Volume, setting: VolumeConfig, first: VolumeInfo) -> ViewerLayer:
    """Make a layer of a volume, in the units of the first input."""
    info = volume.info
    size, offset = (
        [convert(value, info.units, first.units) for value in values]
        for values in (info.voxel_size, info.offset)
    )
    if 2 in (info.ndim, first.ndim):  # it applies to every section
        size[0], offset[0] = first.shape[0] * first.voxel_size[0], first.offset[0]
    levels: dict[Triple, Read] = {
        factors: functools.partial(level.read_padded, pad="edge")
        for factors, level in [*_coarser_levels(volume, setting), ((1, 1, 1), volume)]
    }
    return ViewerLayer(
        name=volume.key,
        kind="input",
        shape=info.shape,
        channels=info.channels,
        dtype=info.dtype,
        voxel_size=(size[0], size[1], size[2]),
        offset=(offset[0], offset[1], offset[2]),
        levels=levels,
    )


def _coarser_levels(volume: Volume, setting: VolumeConfig) -> Iterator[tuple[Triple, Volume]]:
    """Yield the pyramid's levels that are coarser than `volume` by whole factors."""
    for level in other_levels(volume, setting):
        pairs = list(zip(volume.info.shape, level.info.shape, strict=True))
        factors = triple([max(1, round(fine / coarse)) for fine, coarse in pairs])
        if all(n in (m // f, ceil_div(m, f)) for (m, n), f in zip(pairs, factors, strict=True)):
            yield factors, level


def output_layers(record: JobRecord) -> Iterator[ViewerLayer]:
    """Yield a layer for each output. A coarser level is left out until it is complete."""
    plan = record.plan
    done = np.flatnonzero(record.done("s0")[: len(plan.grid())])
    stored = plan.grid().roi(int(done[len(done) // 2])) if len(done) else None
    for index, output in enumerate(plan.outputs):
        levels: dict[Triple, Read] = {}
        for level in range(output.levels if output.has_blocks else 1):
            factors = np.prod([each.factors for each in plan.levels[: level + 1]], axis=0)
            if level == 0 or not record.left(f"s{level}").any():
                levels[triple(factors.tolist())] = open_to_read(plan, output, level).read
        yield ViewerLayer(
            name=f"{key_of('output', index, len(plan.outputs))} {output.path.rpartition('/')[2]}",
            kind="classes" if output.is_labels else "values",
            shape=plan.shape,
            channels=1 if output.is_labels else len(output.channels),
            dtype=output.dtype,
            voxel_size=plan.voxel_size,
            offset=plan.offset,
            levels=levels,
            channel_names=output.channel_names,
            window=_output_window(output, levels[1, 1, 1], stored),
            meshes=finished_meshes(record),
        )


def finished_meshes(record: JobRecord) -> str | None:
    """Return the folder of a job's meshes, once they are complete."""
    if (stage := record.stages.get("mesh-info")) and record.done(stage.name).all():
        is_there = not stage.product.missing(record.of[stage.name], False)
        return stage.product.path.removesuffix("/info") if is_there else None
    return None


def _output_window(output: OutputPlan, read: Read, stored: Roi | None) -> tuple[float, float]:
    if output.range:
        return 0, int(np.iinfo(output.dtype).max)
    if output.bounds or stored is None:
        return output.bounds or (0, 1)
    low, high = _contrast(read, stored)
    return (0, 1) if low >= 0 and high <= 1 else (low, high)


def _contrast(read: Read, within: Roi) -> tuple[float, float]:
    """Choose the display range from a sample in the middle of `within`."""
    shape: Sequence[int] = np.minimum(_CONTRAST_SAMPLE, within.shape).tolist()
    try:
        values = read(Roi(np.subtract(within.center, np.floor_divide(shape, 2)), shape))
    except Exception:  # Each library has its own errors. A damaged chunk is no reason not to look.
        return 0, 1
    finite = values[np.isfinite(values)].astype(float)
    low, high = np.percentile(finite, [0.1, 99.9]).tolist() if finite.size else (0, 0)
    return (low, high) if low < high else (low, low + 1)
