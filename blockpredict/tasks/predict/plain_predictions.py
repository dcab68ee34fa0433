"""Predicting a few regions in this process, for `preview` and `verify`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.engine.build import build_predictor
from blockpredict.engine.model_cache import CachedModel
from blockpredict.engine.torch_flags import computing
from blockpredict.errors import ModelError, RefusedError, describe
from blockpredict.machine.devices import device_here
from blockpredict.tasks.predict.calibration import calibrated_inference
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.sources import PredictSources

Predict = Callable[[Roi], list[NDArray[np.float32]]]


@contextmanager
def plain_predictions(
    plan: PredictPlan, sources: PredictSources, time: int = 0, as_stored: bool = False
) -> Iterator[Predict]:
    """Yield a function that predicts a region of the output array, in float32 or as stored.

    The model is not compiled, since that would take longer than these few passes.
    """
    sources, device = sources.at(plan, time), device_here(sources.config.workers)
    precision = plan.config.model.precision
    with computing(precision):
        with _as_model_error(f"on {device}"):
            inference = calibrated_inference(plan, sources, time, device)
            plain = (inference if as_stored else inference.in_float32).with_settings(compile=False)
            loaded = sources.model_for(device, plan.model)
            model = CachedModel.load(plain, loaded, torch.device(device))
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
