"""Chooses a small part of a job, and predicts it in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.config import WorkersConfig
from blockpredict.errors import ModelError, RefusedError, describe
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.machine.devices import choose_device
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.volumes.sources import Sources

Predict = Callable[[Roi], list[NDArray[np.float32]]]


def centre_of_work(plan: PredictPlan, sources: Sources, masked: NDArray[np.bool_]) -> Triple:
    """Return the output voxel in the middle of the mask, or of the ROI if there is no mask."""
    mask, grid = sources.mask_on(plan), plan.grid()
    if mask is None:
        return triple([length // 2 for length in plan.shape])
    cell = _most_central(~masked.reshape(grid.counts))
    block = grid.roi(int(np.ravel_multi_index(cell, grid.counts)))
    inside = mask.read(block + plan.corner)  # may be empty, as `masked` may be an estimate
    return triple(block.offset + Coordinate(_most_central(inside if inside.any() else ~inside)))


def _most_central(flags: NDArray[np.bool_]) -> tuple[int, ...]:
    """Return the index of a central true flag: the median plane, then row, then column."""
    if flags.ndim == 0:
        return ()
    counts = np.count_nonzero(flags.reshape(len(flags), -1), axis=1).cumsum()
    index = int(np.searchsorted(counts, counts[-1] // 2, side="right"))
    return index, *_most_central(flags[index])


def region_around(plan: PredictPlan, centre: Triple, shape: Sequence[int]) -> Roi:
    """Return a region around `centre`, moved and cropped to lie inside the output array."""
    size = np.minimum(shape, plan.shape)
    return Roi(np.clip(np.subtract(centre, size // 2), 0, plan.shape - size), size)


def device_here(workers: WorkersConfig) -> str:
    """Choose a device for this process. A login node may lack the one that the workers use."""
    if workers.launcher != "local" and workers.device != "cpu":
        return choose_device("auto")
    return choose_device(workers.device)


@contextmanager
def plain_predictions(plan: PredictPlan, sources: Sources, device: str) -> Iterator[Predict]:
    """Yield a function that predicts a region of the output array, in float32.

    The model is not compiled, since that would take longer than these few passes.
    """
    import torch  # takes seconds

    from blockpredict.engine.build import build_predictor
    from blockpredict.engine.model_cache import CachedModel
    from blockpredict.engine.torch_flags import computing

    precision = plan.config.model.precision
    with computing(precision):
        with _as_model_error(f"on {device}"):
            plain = inference_of(plan, plan.point).in_float32.with_settings(compile=False)
            model = CachedModel.load(plain, sources.model_for(device), torch.device(device))
            predictor = build_predictor(plain, sources.inputs, sources.mask_on(plan), model)

        def predict(roi: Roi) -> list[NDArray[np.float32]]:
            with _as_model_error(f"at output voxel {list(roi.center[-plan.ndim :])}"):
                return predictor.predict(roi)

        yield predict


@contextmanager
def _as_model_error(where: str) -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except Exception as error:
        raise ModelError(f"Predicting fails {where}: {describe(error)}") from error
