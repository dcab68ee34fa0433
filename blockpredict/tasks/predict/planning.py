"""Making a plan from the config, the volumes and the model."""

import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Literal, cast

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import Config, OutputConfig, key_of
from blockpredict.config.quantities import parse_duration
from blockpredict.errors import ConfigError
from blockpredict.geometry.planes import in_order
from blockpredict.geometry.volume_info import Normalization, VolumeInfo
from blockpredict.geometry.wide_pieces import WidePieces
from blockpredict.machine.devices import (
    check_int8_device,
    planned_device,
    sum_bytes_for,
    worker_count,
)
from blockpredict.models.loaded import LoadedModel
from blockpredict.outputs.existing import Existing
from blockpredict.outputs.provenance import now
from blockpredict.plans import InputPlan
from blockpredict.tasks import region
from blockpredict.tasks.predict.flips import check_flips
from blockpredict.tasks.predict.layout import choose_layout
from blockpredict.tasks.predict.model_fit import fit_model
from blockpredict.tasks.predict.output_grid import output_grid
from blockpredict.tasks.predict.plan import PredictOutput, PredictPlan, PredictTimePoint
from blockpredict.tasks.predict.planes import check_planes
from blockpredict.tasks.predict.recipe import check_channels, with_recipe
from blockpredict.tasks.predict.sweep_cost import SweepCost
from blockpredict.tasks.predict.trained_voxel_size import axes_offer
from blockpredict.tasks.predict.vectors import check_vectors
from blockpredict.tasks.predict.workload import Workload
from blockpredict.tasks.time_points import input_times, measured_points
from blockpredict.tasks.zarr_layout import (
    chunks_asked_for,
    has_doubling_shards,
    in_3d,
    zarr_formats,
)
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.normalization import clip_of, is_mapped, resolve_normalization
from blockpredict.volumes.sources import Sources, source_plan
from blockpredict.volumes.turned import Turn
from blockpredict.volumes.value_sample import ValueSample
from blockpredict.volumes.volume import Volume

_MOST_CLASSES = {"uint8": 2**8, "float16": 2**11, "uint16": 2**16, "float32": 2**24}


def draft_plan(
    config: Config,
    sources: Sources,
    model: LoadedModel,
    adopted: Sequence[Existing | None],
    started: PredictPlan | None = None,
) -> PredictPlan:
    """Make a plan for a config. Nothing is written.

    `adopted` has, for each output, the existing array whose format and chunks it must follow.
    With `started`, the draft is for resuming that run, and keeps its geometry and padding.
    """
    first = sources.inputs[0].info
    if why := model.why_not(config.model.precision, config.model.compile):
        raise ConfigError(
            f"{why} ({model.kind}). Remove model.compile, and set model.precision to tf32 or "
            "float32."
        )
    if config.model.precision == "int8":
        check_int8_device(planned_device(config.workers))
    keys = [key_of("output", index, len(config.output)) for index in range(len(config.output))]
    config = with_recipe(config, model, started.config if started else None)
    infos = [volume.info for volume in sources.inputs]
    check_channels(model, infos)
    fit = fit_model(config, model, infos, started)
    axes = fit.plan.axes
    grid = output_grid(config, first, axes)
    needed = region.under_output(*grid.covered, axes, first)
    check_planes(config.model, fit.plan, first)
    planes = fit.plan.planes(config.model, first.shape)
    seen = region.with_context(
        region.under_output(*grid.computed, axes, first), axes, first, planes
    )
    point = _sampled(config, sources.inputs, model)
    inputs = tuple(
        _input(config, sources, index, model, needed, seen, linear)
        for index, linear in enumerate(point.normalizations)
    )
    outputs = [
        _output(config, model, *row)
        for row in zip(
            config.output, keys, fit.channels, zarr_formats(config, adopted), strict=True
        )
    ]
    check_flips(planes.mirroring, fit.plan.ndim, outputs)
    outputs = [
        _denormalized(output, key, available, first, model) if setting.denormalize else output
        for output, setting, key, available in zip(
            outputs, config.output, keys, fit.channels, strict=True
        )
    ]
    input_bytes = sum(i.info.channels * np.dtype(i.info.dtype).itemsize for i in inputs)
    # 1 is for the weights.
    channels = 1 + (fit.plan.logits or sum(len(output.channels) for output in outputs))
    job_time = config.workers.time if config.workers.on_cluster else None
    computed_per_output = float(math.prod(each.ratio for each in grid.regridding or ()))
    volume = sources.inputs[0]
    turn = volume.turn if isinstance(volume, ConditionedVolume) else Turn()
    orders = [in_order(turn.order, order) for order in planes.orders]
    sweeps = fit.plan.why_tiles(config.model) is None
    swept_shapes = [in_order(first.shape, o) for o in orders] if sweeps and fit.plan.outline else []
    workload = Workload(
        shape=grid.shape,
        begin=grid.begin,
        regridding=grid.regridding,
        axes=axes,
        orders=orders,
        averages=planes.averages,
        overlap=config.model.overlap,
        cost=fit.plan.cost,
        input_bytes=input_bytes
        * computed_per_output
        / float(math.prod(axis.scale for axis in axes)),
        output_bytes=[output.voxel_bytes for output in outputs],
        sum_bytes=4 * channels * computed_per_output * (planes.averages + bool(grid.regridding)),
        window_bytes=4 * channels * computed_per_output * (config.model.overlap is not None),
        most_sum_bytes=sum_bytes_for(config.workers),
        workers=worker_count(config.workers),
        job_seconds=parse_duration(job_time) / planes.passes if job_time else math.inf,
        on_cpu=planned_device(config.workers) == "cpu",
        precision=config.model.precision,
        pieces=[WidePieces(i.info, planes.block_axes, grid.computed[1]) for i in inputs],
        sweeps=sweeps,
        sweep_costs=[SweepCost(fit.plan, shape) for shape in swept_shapes],
        masked=config.mask is not None,
    )
    given_chunks = chunks_asked_for(config, outputs, adopted, first.ndim)
    given_block = in_3d(config.blocks.shape, "blocks.shape", first.ndim)
    sharded = [index for index, output in enumerate(outputs) if has_doubling_shards(output)]
    layout = choose_layout(workload, given_block, given_chunks, sharded)
    mask = sources.mask
    plan = PredictPlan(
        run_id=uuid.uuid4().hex,
        created=now(),
        config=config,
        model=fit.plan.model_copy(update={"statistics": point.statistics}),
        inputs=inputs,
        mask=source_plan(mask) if mask else None,
        begin=grid.begin,
        offset=grid.offset,
        regridding=grid.regridding,
        levels=region.levels_of(grid.shape, grid.voxel_size, config.output),
        block_shape=layout.block_shape,
        time_points=tuple(_time_points(config, sources.inputs, model, started)),
        slab_axis=layout.slab_axis,
        slab_rows=layout.slab_rows,
        outputs=tuple(
            o.model_copy(update={"chunks": c}) for o, c in zip(outputs, layout.chunks, strict=True)
        ),
    )
    check_vectors(plan, sources, model, started)
    if not (started or config.model.file) and _is_of_monai(model):
        for offer in axes_offer(plan):
            own = ", ".join("zyx"[-plan.model.ndim :])
            raise ConfigError(f"{offer} If that order is right, add `axes: [{own}]`.")
    return plan


def _is_of_monai(model: LoadedModel) -> bool:
    return any(type(part).__module__.startswith("monai.") for part in model.members[0].modules())


def _time_points(
    config: Config, volumes: Sequence[Volume], model: LoadedModel, started: PredictPlan | None
) -> Iterator[PredictTimePoint]:
    """Measure each time point, but for those of a started run."""
    earlier = measured_points(config, started)
    for times in input_times(config, volumes):
        now = [volume.at_time(time) for volume, time in zip(volumes, times, strict=True)]
        yield cast(PredictTimePoint, earlier.get(times) or _sampled(config, now, model, times))


def _sampled(
    config: Config, volumes: Sequence[Volume], model: LoadedModel, times: tuple[int, ...] = ()
) -> PredictTimePoint:
    """Return the normalisation of each input, and what the model's own preprocessing needs."""
    pairs = list(zip(volumes, config.input, strict=True))
    linear = [resolve_normalization(v, s.normalize, v.key, model.normalizes) for v, s in pairs]
    statistics = None
    if model.preprocessing and all(volume.is_written for volume in volumes):
        samples = [ValueSample.of(volume, clip_of(setting.normalize)) for volume, setting in pairs]
        statistics = model.preprocessing.measure([sample.whole for sample in samples])
        halves = zip(*(each.halves or (each.whole,) * 2 for each in samples), strict=True)
        if any(each.halves for each in samples) and not model.preprocessing.agrees(*halves):
            linear[0] = linear[0].model_copy(update={"is_provisional": True})
    return PredictTimePoint(times=times, normalizations=tuple(linear), statistics=statistics)


def _input(
    config: Config,
    sources: Sources,
    index: int,
    model: LoadedModel,
    needed: tuple[Sequence[int], Sequence[int]],
    seen: Roi,
    normalization: Normalization,
) -> InputPlan:
    """Plan one input: its alignment with the first and its normalisation."""
    key, volume = key_of("input", index, len(config.input)), sources.inputs[index]
    normalize = config.input[index].normalize
    if model.normalizes and is_mapped(normalize):
        raise ConfigError(
            f"{key}.normalize is set, but a {model.kind} brings its own preprocessing, which "
            "expects raw values. Remove the key."
        )
    origin = region.align_input(volume.info, sources.inputs[0].info, key, needed)
    return InputPlan(
        **dict(source_plan(volume)),
        origin=origin,
        shortfall=region.shortfall(volume.info, key, origin, seen),
        normalization=normalization,
    )


def _output(
    config: Config,
    model: LoadedModel,
    output: OutputConfig,
    key: str,
    available: int,
    zarr_format: Literal[2, 3],
) -> PredictOutput:
    """Plan one output from `available` channels. Its chunks are chosen later, with the blocks."""
    classes = model.recipe.classes
    regions = classes.region_labels if classes and output.argmax else ()
    available = max(regions) + 1 if regions else available
    channels = output.channels or tuple(range(available))
    if max(channels) >= available:
        raise ConfigError(
            f"{key}.channels is {list(channels)}, but the model gives {available} channel(s). "
            f"Use numbers from 0 to {available - 1}."
        )
    if output.channel_names and len(output.channel_names) != len(channels):
        raise ConfigError(
            f"{key}.channel_names has {len(output.channel_names)} name(s), but the output has "
            f"{len(channels)} channel(s). Give one for each."
        )
    activation = output.activation or config.model.activation
    if (activation == "softmax" and available == 1) or (output.argmax and len(channels) == 1):
        raise ConfigError(
            f"{key} takes {'argmax' if output.argmax else 'softmax'} of one channel, which is the "
            "same everywhere. Use `activation: sigmoid`, without argmax."
        )
    dtype = output.dtype or (
        ("uint8" if len(channels) <= 256 else "uint16") if output.argmax else "float32"
    )
    is_integer = dtype.startswith("uint")
    if output.argmax and len(channels) > _MOST_CLASSES[dtype]:
        raise ConfigError(
            f"{key}.dtype is {dtype}, too small for {len(channels)} classes. Use uint16."
        )
    ends = output.range or (0.0, 1.0)
    if ends != (0, 1) and (output.argmax or not is_integer):
        raise ConfigError(
            f"{key}.range is {list(ends)}, but it applies only to values stored as "
            f"integers. Remove it, or set {key}.dtype to uint8 or uint16 without argmax."
        )
    return PredictOutput(
        path=output.path,
        format=output.format,
        blocks_path=output.blocks_path,
        select=output.select,
        activation=activation,
        channels=channels,
        channel_names=output.channel_names,
        values="classes" if output.argmax else "real",
        regions=regions,
        dtype=dtype,
        range=ends if is_integer and not output.argmax else None,
        chunks=(1, 1, 1),
        compression=output.compression,
        zarr_format=zarr_format,
        shard=output.shard,
        layout=output.layout,
        levels=output.levels,
    )


def _denormalized(
    output: PredictOutput, key: str, available: int, first: VolumeInfo, model: LoadedModel
) -> PredictOutput:
    """Plan for an output to hold the first input's raw values."""
    if model.normalizes:
        raise ConfigError(
            f"{key}.denormalize can't undo the preprocessing that a {model.kind} brings. "
            "Remove the key."
        )
    if first.channels not in (1, available):
        raise ConfigError(
            f"{key}.denormalize needs a channel for each of the first input's {first.channels}, "
            f"but the model gives {available}. Remove the key."
        )
    ends = output.range
    # Raw integers are stored as they are.
    if ends == (0, 1) and np.dtype(first.as_read.dtype).kind in "ui":
        ends = (0.0, float(np.iinfo(output.dtype).max))
    return output.model_copy(update={"denormalize": True, "range": ends})
