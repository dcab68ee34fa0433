"""Refusing `model.flips` and `model.planes` where they would average directions to nothing."""

from dataclasses import replace

import torch
from funlib.geometry import Roi
from torch import Tensor
from torch.nn.functional import avg_pool3d

from blockpredict.config import key_of
from blockpredict.engine.feeding import Feeder
from blockpredict.engine.inference import Inference
from blockpredict.engine.transfer import Transfer
from blockpredict.errors import BlockpredictError, ConfigError
from blockpredict.geometry.blocks import triple
from blockpredict.geometry.regridding import covering
from blockpredict.geometry.tiling import MODEST_FOOTPRINT, cheapest_tiling
from blockpredict.models.fixed_norms import as_trained
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.tracing.errors import PassError
from blockpredict.models.tracing.passes import Tracing
from blockpredict.models.tracing.state import Snapshot
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictOutput, PredictPlan
from blockpredict.volumes.sampling import spread_boxes
from blockpredict.volumes.sources import Sources

_SAMPLE = {2: (1, 128, 128), 3: (24, 32, 32)}  # output voxels, by the model's axes
_PLACES, _MASK_PLACES = 8, 64
# The cosine between a channel and its mirrored pass. Trained flows are near -1, logits near 1.
_OPPOSED = -0.7


def check_vectors(
    plan: PredictPlan, sources: Sources, model: LoadedModel, started: PredictPlan | None
) -> None:
    """Check `model.vectors`. Where it is absent, look for a channel that needs it."""
    inference = inference_of(plan)
    if inference.planes.passes == 1 and not inference.planes.turns_vectors:
        return
    if given := plan.config.model.vectors:
        _check_given(plan, inference)
    is_known = model.recipe.vectors or model.recipe.classes  # classes have no direction
    if given != {} and not is_known and not started:
        _refuse_sign_changes(plan, sources, model)


def _check_given(plan: PredictPlan, inference: Inference) -> None:
    vectors, planes = inference.mirroring.vectors, inference.planes
    named = {channel for own in vectors for channel in own}
    if named and len({output.select for output in plan.outputs}) > 1:
        raise ConfigError(
            "model.vectors is set, but the outputs select different results of the model, so it "
            "is unclear which holds the vectors. Predict the others in another job."
        )
    if affinities := sorted(named.intersection(range(len(inference.mirroring.offsets(0))))):
        raise ConfigError(
            f"model.vectors has channel {affinities[0]}, which model.neighborhood says is an "
            "affinity. Remove it from one of them."
        )
    if planes.turns_vectors and {len(vectors[1]), len(vectors[2])} != {max(map(len, vectors))}:
        raise ConfigError(
            "model.planes turns the model's y and x into other axes, so model.vectors needs as "
            "many channels for y as for x, and no more for z."
        )
    for number, output in enumerate(plan.outputs):
        key = key_of("output", number, len(plan.outputs))
        if not plan.config.output[number].channels and named - set(output.channels):
            raise ConfigError(
                f"model.vectors has channel {max(named)}, but the model gives "
                f"{len(output.channels)} channel(s). Count them from 0."
            )
        if named.intersection(output.channels) and output.activation == "softmax":
            raise ConfigError(
                f"{key} takes the softmax of model.vectors' channels, which has no opposite. "
                "Remove the activation, or set model.vectors to {}."
            )
        if planes.turns_vectors:
            _check_turned(inference, output, key)


def _check_turned(inference: Inference, output: PredictOutput, key: str) -> None:
    vectors = inference.mirroring.vectors
    for axis, name in enumerate("zyx"):
        orders = inference.planes.containing(axis)
        for index, channel in enumerate(vectors[axis]):
            if channel not in output.channels:
                continue
            if not orders:
                raise ConfigError(
                    f"Channel {channel} points along {name}, which none of model.planes contains. "
                    f"Add such a plane, or leave the channel out of {key}.channels."
                )
            needed = {vectors[order.index(axis)][index] for order in orders}
            if lacking := sorted(needed - set(output.channels)):
                raise ConfigError(
                    f"On one of model.planes, channel {channel} of model.vectors comes from "
                    f"channel {lacking[0]}. Add that to {key}.channels."
                )


def _refuse_sign_changes(plan: PredictPlan, sources: Sources, model: LoadedModel) -> None:
    """Mirror a tile of the input along each axis, and compare the model's results."""
    inference = inference_of(plan).on_model_grid
    ndim = plan.model.ndim
    axes = (1, 2) if len(inference.planes.orders) > 1 else inference.mirroring.flips
    heads = [(output.select, output.channels) for output in plan.outputs]
    question = repr(("no vectors", plan.config.model, heads))
    if question in model.findings:
        return
    # As it was trained, since it is not calibrated yet.
    findings, model = model.findings, as_trained(model.as_planned(plan.model))
    model.calibrate(plan.model.statistics)
    as_loaded, channels = Snapshot(model.members[0]), [i.info.channels for i in plan.inputs]
    box = Roi((0, 0, 0), _SAMPLE[ndim]).intersect(Roi((0, 0, 0), inference.roi.shape))
    sample = _busiest_tile(plan, sources, box)
    try:
        for number, output in enumerate(plan.outputs):
            tracing = Tracing(model, ndim, channels, {"output": output.select})
            inputs = sample or tracing.noise(_tile_shape(inference, box))
            inputs = [x[:1].repeat_interleave(model.batch_size or 1, 0) for x in inputs]
            stored = [c for c in output.channels if c >= len(inference.mirroring.offsets(number))]
            found = {axis: _opposed(tracing, inputs, axis, stored) for axis in axes}
            _refuse_found(inference, found, key_of("output", number, len(plan.outputs)))
    except PassError:
        return  # the run fails on that tile too, and says why
    finally:
        as_loaded.restore()
    if sample:
        findings[question] = True


def _refuse_found(inference: Inference, found: dict[int, dict[int, float]], key: str) -> None:
    """Refuse channels that change sign, unless `model.vectors` says how to turn them back."""
    seen = ", ".join(f"{'zyx'[axis]}: {list(own)}" for axis, own in found.items() if own)
    if seen and inference.settings.vectors is None:
        raise ConfigError(
            f"Channels of {key} change sign when the input is mirrored, so model.flips and "
            "model.planes would average them away.\nSet model.vectors to the channels that point "
            f"along each axis, which seem to be {{{seen}}}, or to {{}} if none does."
        )
    for axis, centres in found.items():
        if shifted := [c for c in inference.mirroring.vectors[axis] if centres.get(c)]:
            raise ConfigError(
                f"model.vectors has channel {shifted[0]}, which turns about 0.5 and not about 0. "
                "Take the last sigmoid out of the net, and set model.activation to sigmoid."
            )


def _opposed(
    tracing: Tracing, inputs: list[Tensor], axis: int, channels: list[int]
) -> dict[int, float]:
    """Return the channels that change sign with a mirror, each with the value that it turns about.

    They must do so on a blurred tile too: on fine noise, any kernel may look like a derivative.
    """
    centres = dict.fromkeys(channels, 0.0)
    for tiles in (inputs, [_blurred(_blurred(x)) for x in inputs]):
        if not centres:
            break
        fed = [x if tracing.ndim == 3 else x[:, :, 0] for x in tiles]
        plain = tracing.compute(fed).flatten(1).double()
        mirrored = tracing.compute([x.flip(axis - 3) for x in fed]).flip(axis - 3).flatten(1)
        # A channel that ends in a sigmoid of its own turns about one half.
        centre = ((plain >= 0) & (plain <= 1)).all(1, keepdim=True) / 2
        cosines = torch.cosine_similarity(
            (plain - centre).nan_to_num(0), (mirrored - centre).nan_to_num(0), eps=1e-30
        )
        centres = {c: float(centre[c]) for c in centres if cosines[c] < _OPPOSED}
    return centres


def _blurred(tile: Tensor) -> Tensor:
    sides = [3 if n >= 3 else 1 for n in tile.shape[2:]]
    return avg_pool3d(tile, sides, 1, [side // 2 for side in sides], count_include_pad=False)


def _busiest_tile(plan: PredictPlan, sources: Sources, box: Roi) -> list[Tensor] | None:
    """Return the normalised inputs of the sample tile that varies most. None if all are blank."""
    if not all(volume.is_written for volume in [*sources.inputs, sources.mask] if volume):
        return None
    # At the step to a border of zeros, any kernel may look like a derivative too.
    whole = inference_of(plan)
    feeds = tuple(replace(feed, pad="symmetric") for feed in whole.inputs)
    inference = replace(whole, inputs=feeds).on_model_grid
    feeder = Feeder(inference, sources.inputs, Transfer(torch.device("cpu")))
    mask, best, most, tried = sources.mask_on(plan), None, 0.0, 0
    for place in spread_boxes(
        triple(inference.roi.shape), box.shape, _MASK_PLACES if mask else _PLACES
    ):
        roi = place + inference.roi.begin
        stored = covering(whole.regridding, roi) if whole.regridding else roi
        tiles = cheapest_tiling(
            inference.tilers(), inference.model.cost, roi, MODEST_FOOTPRINT
        ).tiles[:1]
        try:
            if tried == _PLACES or (mask and not mask.read(stored).any()):
                continue
            inputs = feeder.tiles(feeder.read(tiles), tiles)
        except BlockpredictError:
            continue  # the run reports what can't be read
        tried += 1
        if (spread := float((inputs[0] - inputs[0].mean()).abs().sum())) > most:
            best, most = [x.contiguous() for x in inputs], spread
    return best


def _tile_shape(inference: Inference, box: Roi) -> tuple[int, ...]:
    return cheapest_tiling(inference.tilers(), inference.model.cost, box, MODEST_FOOTPRINT).shape
