"""Making the plan of a `segment` job."""

import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import Config, NormalizeConfig, SegmentConfig
from blockpredict.config.export_paths import tiff_path
from blockpredict.errors import ConfigError, VolumeError, require_extra
from blockpredict.geometry.blocks import Triple, ceil_div, round_up, triple
from blockpredict.geometry.cost import Cost
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.volume_info import Normalization
from blockpredict.outputs.existing import Existing
from blockpredict.outputs.provenance import now
from blockpredict.plans import Edge, InputPlan, ModelPlan, OutputPlan, Plan, SourcePlan
from blockpredict.tasks import region
from blockpredict.tasks.predict.workload import CHUNK_BYTES
from blockpredict.tasks.zarr_layout import chunks_asked_for, in_3d, zarr_formats
from blockpredict.volumes.normalization import resolve_normalization
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.sampling import capped, spread_boxes
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

Offsets = tuple[tuple[int, ...], ...]
_BLOCK_VOXELS = 2**23
_MOST_BLOCK_VOXELS = 2**30  # pieces are numbered in 32 bits
_SAMPLE_BOX, _SAMPLE_BOXES = (16, 64, 64), 8
# Each output voxel lies on the input voxel of the same number.
_NO_MODEL = ModelPlan(
    digest="",
    kind="segmentation",
    members=0,
    ndim=3,
    axes=(AxisGeometry(),) * 3,
    inexact=(),
    measured=None,
    cost=Cost(),
)


def draft_segment_plan(
    config: Config, sources: Sources, adopted: Sequence[Existing | None]
) -> Plan:
    """Make a plan for a config. Nothing is written."""
    settings, volume, mask = config.segment, sources.inputs[0], sources.mask
    assert settings
    if settings.method != "components":
        require_extra("numba", "segment")
    first, axes, output = volume.facts, _NO_MODEL.axes, config.output[0]
    begin, shape = region.output_region(config.roi, first, axes)
    voxel_size, offset = region.output_placement(first, axes, begin)
    _check_channels(settings, volume)
    edges = _edges(config, volume, shape) if settings.method == "agglomerate" else ()
    meaning = _meaning(config, volume)
    as_uint8 = [1] if settings.method == "seeded" else [edge[0] for edge in edges if edge]
    _check_probabilities(
        volume, Roi(begin, shape), meaning, [0] if settings.boundaries else as_uint8
    )
    if settings.method == "components" and not config.input[0].normalize:
        _check_is_no_class_map(volume, Roi(begin, shape), settings.threshold)
    source = InputPlan(
        facts=first,
        origin=(0, 0, 0),
        normalization=meaning,
        sample=tuple(volume.sample_digest()),
        roi_sample=tuple(volume.region_digest(Roi(begin, shape))),
    )
    labels = OutputPlan(
        select=None,
        activation="none",
        channels=(0,),
        argmax=True,
        dtype=output.dtype or ("uint32" if tiff_path(output.path) else "uint64"),
        range=None,
        chunks=(1, 1, 1),
        zarr_format=zarr_formats(config, adopted)[0],
        **output.model_dump(include={"path", "compression", "shard", "layout", "levels"}),
    )
    (chunks,) = chunks_asked_for(config, [labels], adopted, first.ndim)
    given = in_3d(config.blocks.shape, "blocks.shape", first.ndim)
    block, chunks = _layout(shape, given, chunks, labels.voxel_bytes)
    return Plan(
        run_id=uuid.uuid4().hex,
        created=now(),
        config=config,
        model=_NO_MODEL,
        edges=edges,
        inputs=(source,),
        mask=SourcePlan(facts=mask.facts, sample=tuple(mask.sample_digest())) if mask else None,
        begin=begin,
        offset=offset,
        levels=region.pyramid(shape, voxel_size, output.levels),
        block_shape=block,
        slab_axis=0,
        slab_rows=None,
        outputs=(labels.model_copy(update={"chunks": chunks}),),
    )


def _check_channels(settings: SegmentConfig, volume: Volume) -> None:
    wanted = {"components": "one channel", "seeded": "two channels: foreground, then boundary"}
    takes = "one channel of boundaries" if settings.boundaries else wanted.get(settings.method)
    if takes and volume.facts.channels != (2 if settings.method == "seeded" else 1):
        raise ConfigError(
            f"segment.method {settings.method} takes {takes}, but the input has "
            f"{volume.facts.channels}. Choose with input.channels."
        )


def _edges(config: Config, volume: Volume, shape: Triple) -> tuple[Edge | None, ...]:
    """Find the channel, and the sign of its offset, that weighs the edges along each axis."""
    settings = config.segment
    assert settings
    if settings.boundaries:
        given = settings.neighborhood or ((1, 0, 0), (0, 1, 0), (0, 0, 1))
    else:
        given = _affinity_offsets(settings.neighborhood, volume, config.input[0].channels)
    offsets = [(0, *row)[-3:] for row in given]
    edges = []
    for axis, name in enumerate("zyx"):
        units = {tuple(sign * (d == axis) for d in range(3)): sign for sign in (-1, 1)}
        edges.append(next(((c, units[row]) for c, row in enumerate(offsets) if row in units), None))
        if edges[-1] is None and shape[axis] > 1 and not (axis == 0 and settings.per_section):
            alone = " To segment each section alone, set segment.per_section." * (axis == 0)
            raise ConfigError(
                f"No affinity joins neighbouring voxels along {name}. Check the neighborhood and "
                f"input.channels.{alone}"
            )
    return tuple(edge and (0, 1) if settings.boundaries else edge for edge in edges)


def _affinity_offsets(given: Offsets, volume: Volume, channels: Sequence[int] | None) -> Offsets:
    """Return the offset of each channel that is read, by the config or the input's attribute."""
    try:
        rows = [tuple(map(int, row)) for row in volume.attributes.get("neighborhood", ())]
    except (TypeError, ValueError):
        rows = []
    stored = tuple(rows[c] if c < len(rows) else () for c in channels or range(len(rows)))
    if not (given or rows):
        raise ConfigError(
            "The offsets of the input's affinities are unknown, and a wrong sign would go "
            "unnoticed. Give them as in training: segment.neighborhood: [[-1, 0, 0], [0, -1, 0], "
            "[0, 0, -1]]. For one channel of boundaries, set segment.boundaries: true."
        )
    if any(b and (0, *a)[-3:] != (0, *b)[-3:] for a, b in zip(given, stored, strict=False)):
        raise ConfigError(
            f"segment.neighborhood is {list(map(list, given))}, but the input's attribute says "
            f"{list(map(list, stored))}. Remove the key, or correct the attribute."
        )
    offsets = given or stored
    if len(offsets) > volume.facts.channels:
        raise ConfigError(
            f"The neighborhood has {len(offsets)} offsets, but the input has "
            f"{volume.facts.channels} channel(s). Give one offset for each affinity."
        )
    return offsets


def _meaning(config: Config, volume: Volume) -> Normalization:
    """Return what the stored values stand for: by an output's own range, else by `normalize`."""
    setting, ranges = config.input[0], {volume.value_range}
    if len(setting.paths) > 1:
        ranges = set()
        for path in setting.paths:
            with open_volume(
                setting.model_copy(update={"path": path, "channels": None}), "input"
            ) as part:
                ranges.add(part.value_range)
    if len({each or (0, 1) for each in ranges}) > 1:
        raise ConfigError(
            "input.path lists outputs that were stored with different ranges. Store them with "
            "the same output.range, or as channels of one output."
        )
    if not (ends := next(filter(None, ranges), None)):
        return resolve_normalization(volume, setting.normalize, "input")
    own = NormalizeConfig.model_validate({"from": [0, int(np.iinfo(volume.dtype).max)], "to": ends})
    meaning = resolve_normalization(volume, own, "input")
    ignored = "; input.normalize has no effect" if setting.normalize else ""
    return meaning.model_copy(
        update={"description": f"{meaning.description}, its own range{ignored}"}
    )


def _check_probabilities(
    volume: Volume, roi: Roi, meaning: Normalization, channels: Sequence[int]
) -> None:
    """Refuse values such as logits before the run, if a sample has them. Each block checks too."""
    for values in _samples(volume, roi) if channels else ():
        for channel in set(channels):
            meant = np.nan_to_num(values[channel]) * meaning.scale[channel] + meaning.shift[channel]
            if meant.min() < -0.01 or meant.max() > 1.01:
                raise VolumeError(
                    f"Channel {channel} of the input has values from {meant.min():.3g} to "
                    f"{meant.max():.3g}, but this method needs 0 to 1. Predict with "
                    "`activation: sigmoid`, or set input.normalize."
                )


def _check_is_no_class_map(volume: Volume, roi: Roi, threshold: float) -> None:
    """Refuse labels, or 0 and 1, that the default scaling would put below the threshold."""
    if volume.dtype.kind != "u" or volume.value_range:
        return
    top, highest = np.iinfo(volume.dtype).max, 0
    for values in _samples(volume, roi):
        highest = max(highest, int(values.max()))
    is_class_map = volume.facts.run_id or highest == 1
    if is_class_map and max(highest, 1) <= threshold * top:
        raise ConfigError(
            f"The input holds classes, but its values are divided by {top}, which puts them below "
            "segment.threshold. To compare them as they are, set `input.normalize: none`."
        )


def _samples(volume: Volume, roi: Roi) -> Iterator[NDArray[Any]]:
    for box in spread_boxes(roi.shape, _SAMPLE_BOX, _SAMPLE_BOXES):
        try:
            yield volume.read(box + roi.begin)
        except Exception:  # Each library has its own errors. The block's read will report it.
            continue


def _layout(
    shape: Triple, given: Triple | None, chunks: Triple | None, itemsize: int
) -> tuple[Triple, Triple]:
    """Choose a block shape, and a chunk shape that divides it."""
    block = triple(list(map(min, given, shape)) if given else capped(shape, _BLOCK_VOXELS))
    if chunks is None:
        parts = map(ceil_div, block, capped(block, int(CHUNK_BYTES / itemsize)))
        chunks = triple(list(map(ceil_div, block, parts)))
    block = triple(list(map(round_up, block, chunks)))
    if math.prod(map(min, block, shape)) > _MOST_BLOCK_VOXELS:
        raise ConfigError(f"Blocks of {list(block)} have over 2³⁰ voxels. Lower blocks.shape.")
    return block, chunks
