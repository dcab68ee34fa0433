"""The engine of a job, without a worker around it."""

from dataclasses import dataclass

import torch

from blockpredict.config.loading import load_config
from blockpredict.engine.inference import Inference
from blockpredict.engine.placement import place_predictor, place_runner
from blockpredict.engine.resident import ResidentModel
from blockpredict.engine.transfer import Transfer
from blockpredict.jobs.planner import Planner
from blockpredict.tasks.predict.inference import inference_of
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
        sources = Sources(config)
        plan = Planner(config, sources).draft
        return cls(inference_of(plan), sources, sources.mask_on(plan))

    def resident(self, device="cpu"):
        model = self.sources.model_for(device)
        return ResidentModel.load(self.inference, model, torch.device(device))

    def runner(self):
        transfer = Transfer(torch.device("cpu"))
        return place_runner(self.inference, self.sources.inputs, self.resident(), transfer)

    def predictor(self, device="cpu", resident=None):
        resident = resident or self.resident(device)
        return place_predictor(self.inference, self.sources.inputs, self.mask, resident)
