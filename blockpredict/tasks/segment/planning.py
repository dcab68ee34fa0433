"""Making the plan of a `segment` job."""

import math
import uuid
from collections.abc import Iterator, Sequence

import numpy as np

from blockpredict import tables
from blockpredict.config import Config, NormalizeConfig
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple, ceil_div, round_up, triple
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.shards import SHARD_BYTES, chunks_per_shard, shard_of_blocks
from blockpredict.geometry.volume_info import Normalization
from blockpredict.outputs.existing import Existing
from blockpredict.outputs.provenance import now
from blockpredict.plans import InputPlan, OutputPlan, TimePoint
from blockpredict.stages.exporter import Exporter, exporter_type
from blockpredict.tasks import region
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.time_points import input_times, measured_points
from blockpredict.tasks.zarr_layout import (
    CHUNK_BYTES,
    chunks_asked_for,
    has_doubling_shards,
    in_3d,
    zarr_formats,
)
from blockpredict.volumes.normalization import resolve_normalization
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.sources import Sources, source_plan
from blockpredict.volumes.volume import Volume

_MOST_BLOCK_VOXELS = 2**30  # fragments are numbered in 32 bits
_VOXEL_ON_VOXEL = (AxisGeometry(),) * 3


def draft_plan(
    config: Config,
    sources: Sources,
    adopted: Sequence[Existing | None],
    started: SegmentPlan | None = None,
) -> SegmentPlan:
    """Make a plan for a config. See `Task.plan`."""
    volume, mask, output = sources.inputs[0], sources.mask, config.output[0]
    first = volume.info
    begin, shape = region.output_region(config.roi, first, _VOXEL_ON_VOXEL)
    voxel_size, offset = region.output_placement(first, _VOXEL_ON_VOXEL, begin)
    labels = OutputPlan(
        path=output.path,
        format=output.format,
        blocks_path=output.blocks_path,
        values="objects",
        channels=(0,),
        dtype=output.dtype or (exporter_type(output.format) or Exporter).label_dtype,
        chunks=(1, 1, 1),
        zarr_format=zarr_formats(config, adopted)[0],
        **output.model_dump(include={"compression", "shard", "layout", "levels"}),
    )
    (chunks,) = chunks_asked_for(config, [labels], adopted, first.ndim)
    given = in_3d(config.blocks.shape, "blocks.shape", first.ndim)
    assert config.segment
    method = tables.load(tables.METHODS[config.segment.method])
    default = method.default_block(config.segment, volume, shape)
    unit = method.block_unit(config.segment, shape)
    block, chunks = _layout(shape, given or default, chunks, labels, unit, bool(given))
    unsharded = labels.model_copy(update={"shard": False})
    own = _own_range(config, volume)
    normalization = own or resolve_normalization(volume, config.input[0].normalize, "input")
    plan = SegmentPlan(
        run_id=uuid.uuid4().hex,
        created=now(),
        config=config,
        firm_edges=started.firm_edges if started else True,
        inputs=(
            InputPlan(**dict(source_plan(volume)), origin=(0, 0, 0), normalization=normalization),
        ),
        mask=source_plan(mask) if mask else None,
        begin=begin,
        offset=offset,
        levels=region.levels_of(shape, voxel_size, config.output),
        block_shape=block,
        default_block_shape=_layout(shape, default, None, unsharded, unit, False)[0],
        time_points=tuple(_time_points(config, volume, own, started)),
        outputs=(labels.model_copy(update={"chunks": chunks}),),
    )
    plan = method_of(plan).resolved(volume)
    method_of(plan).check(InputSample(plan, sources))
    return plan.model_copy(update={"fill": _fill(plan, started)})


def _fill(plan: SegmentPlan, started: SegmentPlan | None) -> Triple:
    """Return `segment.fill` for each axis. A started run keeps the default that it began with."""
    method, steps = method_of(plan), plan.settings.fill
    if steps is None:
        steps = (
            max(started.fill) if started and started.settings.fill is None else method.usual_fill
        )
    return steps * method.joins_sections, steps, steps


def _time_points(
    config: Config, volume: Volume, own: Normalization | None, started: SegmentPlan | None
) -> Iterator[TimePoint]:
    """Measure each time point, but for those of a started run."""
    known, normalize = measured_points(config, started), config.input[0].normalize
    for times in input_times(config, [volume]):
        yield known.get(times) or TimePoint(
            times=times,
            normalizations=(
                own or resolve_normalization(volume.at_time(*times), normalize, "input"),
            ),
        )


def _own_range(config: Config, volume: Volume) -> Normalization | None:
    """Return what the stored values stand for, if the input is an output with a range."""
    if config.segment and config.segment.keeps_ids:
        return resolve_normalization(volume, "none", "input")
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
        return None
    own = NormalizeConfig.model_validate({"from": [0, int(np.iinfo(volume.dtype).max)], "to": ends})
    meaning = resolve_normalization(volume, own, "input")
    ignored = "; input.normalize has no effect" if setting.normalize else ""
    return meaning.model_copy(
        update={"description": f"{meaning.description}, its own range{ignored}"}
    )


def _layout(
    shape: Triple,
    given: Sequence[int],
    chunks: Triple | None,
    labels: OutputPlan,
    unit: Triple,
    is_asked: bool,
) -> tuple[Triple, Triple]:
    """Choose a block shape that is a multiple of `unit`, and a chunk shape that divides it."""
    block = triple(list(map(min, map(round_up, given, unit), shape)))
    is_sharded, itemsize = has_doubling_shards(labels), labels.voxel_bytes
    stays = [step > 1 and side < n for step, side, n in zip(unit, block, shape, strict=True)]
    if chunks is None:
        most = SHARD_BYTES if is_sharded else CHUNK_BYTES
        parts = list(map(ceil_div, block, capped(block, int(most / itemsize))))
        for axis in range(3):
            while stays[axis] and block[axis] % parts[axis]:
                parts[axis] -= 1
        file = triple(list(map(ceil_div, block, parts)))
        inner = chunks_per_shard(file, shape, stays) if is_sharded else (1, 1, 1)
        chunks = triple(list(map(ceil_div, file, inner)))
        file = triple(list(map(round_up, file, inner)))
    elif is_sharded:
        file, block = shard_of_blocks(chunks, shape, itemsize, block, block, is_asked or any(stays))
    else:
        file = chunks
    block = triple(
        [
            min(round_up(side, math.lcm(whole, step)), round_up(length, whole))
            for side, whole, step, length in zip(block, file, unit, shape, strict=True)
        ]
    )
    if math.prod(map(min, block, shape)) > _MOST_BLOCK_VOXELS:
        raise ConfigError(f"Blocks of {list(block)} have over 2³⁰ voxels. Lower blocks.shape.")
    return block, chunks
