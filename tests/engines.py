"""The engine of a job, without a worker around it."""

from dataclasses import dataclass

import torch

from blockpredict.config.loading import load_config
from blockpredict.engine.build import build_predictor
from blockpredict.engine.inference import Inference
from blockpredict.engine.memory import Memory
from blockpredict.engine.model_cache import CachedModel
from blockpredict.engine.predictor import Predictor
from blockpredict.engine.transfer import Transfer
from blockpredict.jobs.drafts import Drafts
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.task import sources_of
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.sources import Sources


@dataclass
class Engine:
    """What the engine is given for one config."""

    inference: Inference
    sources: Sources
    mask: Mask | None

    @classmethod
    def of(cls, settings):
        config = load_config(settings)
        sources = sources_of(config)
        plan = Drafts(sources).for_new_run()
        return cls(inference_of(plan), sources, sources.mask_on(plan))

    def model(self, device="cpu"):
        loaded = self.sources.model_for(device, self.inference.model)
        return CachedModel.load(self.inference, loaded, torch.device(device))

    def predictor(self, device="cpu", model=None):
        model = model or self.model(device)
        return build_predictor(self.inference, self.sources.inputs, self.mask, model)


def predictor_of(inference, mask, runner):
    """A predictor around a runner that has no model."""
    transfer = Transfer(torch.device("cpu"))
    return Predictor(inference, mask, runner, transfer, Memory(lambda: 2**30), list)
