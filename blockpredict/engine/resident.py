"""A model that stays on a worker's device while the worker goes from job to job."""

from dataclasses import dataclass

import torch

from blockpredict.engine.mirrored_network import network_for
from blockpredict.engine.network import Network
from blockpredict.engine.network_spec import NetworkSpec
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.probe.capture import CaptureError, capture
from blockpredict.models.probe.graph import Graph
from blockpredict.plans import Plan
from blockpredict.volumes.sources import Sources


@dataclass
class ResidentModel:
    """A network on its device, with its captured graph and what the self-checks have shown."""

    key: object
    network: Network
    graph: Graph | None
    swept: SweptModel | None = None  # of an earlier job, whose prepared layers serve the next

    @classmethod
    def load(cls, plan: Plan, sources: Sources, device: torch.device) -> "ResidentModel":
        model = sources.model_for(str(device))
        graph = _graph_of(model, plan) if plan.sweeps else None  # before the weights leave the CPU
        return cls(_key(plan, device), network_for(plan, model, device), graph)

    def serves(self, plan: Plan, device: torch.device) -> bool:
        """Whether a job has the same model, and takes the same results from it."""
        return self.key == _key(plan, device)


def _key(plan: Plan, device: torch.device) -> object:
    return plan.config.model, NetworkSpec.of(plan), plan.sweeps, device


def _graph_of(model: LoadedModel, plan: Plan) -> Graph | None:
    """Capture the model. That can fail for a run that an earlier release planned."""
    if model.preprocessing and plan.model.statistics:
        model.preprocessing.calibrate(plan.model.statistics)
    channels = [source.facts.channels for source in plan.inputs]
    try:
        return capture(model, plan.model, channels, [output.select for output in plan.outputs])
    except CaptureError:
        return None
