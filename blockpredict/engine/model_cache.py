"""A model that stays on a worker's device while the worker goes from job to job."""

from dataclasses import dataclass

import torch

from blockpredict.engine.calibrating import apply_calibration
from blockpredict.engine.inference import Inference
from blockpredict.engine.mirrored_network import MirroredNetwork
from blockpredict.engine.network import Network
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.tracing.capture import CaptureError, capture
from blockpredict.models.tracing.graph import Graph


@dataclass
class CachedModel:
    """A network on its device, with its captured graph and what the self-checks have shown."""

    key: object
    network: Network
    graph: Graph | None
    swept: SweptModel | None = None  # of an earlier job, whose prepared layers serve the next

    @classmethod
    def load(cls, inference: Inference, model: LoadedModel, device: torch.device) -> "CachedModel":
        """Move a model to a device. The caller must not use the model again."""
        apply_calibration(model, inference.calibration)
        graph = _graph_of(model, inference) if inference.sweeps else None  # while it is on the CPU
        spec, mirroring = inference.network_spec, inference.mirroring
        if mirroring.flips and mirroring.by_tile:
            network: Network = MirroredNetwork(spec, model, device, mirroring)
        else:
            network = Network(spec, model, device)
        return cls(_key(inference, device), network, graph)

    def serves(self, inference: Inference, device: torch.device) -> bool:
        """Whether a job has the same model, and takes the same results from it."""
        return self.key == _key(inference, device)


def _key(inference: Inference, device: torch.device) -> object:
    return inference.settings, inference.network_spec, inference.sweeps, device


def _graph_of(model: LoadedModel, inference: Inference) -> Graph | None:
    """Capture the model. Return None if that fails, though the plan names no reason."""
    model.calibrate(inference.model.statistics)
    channels = [source.info.channels for source in inference.inputs]
    selects = [output.head.select for output in inference.outputs]
    try:
        return capture(model, inference.model, channels, selects)
    except CaptureError:
        return None
