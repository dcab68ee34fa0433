"""Running the net with torch."""

import numpy as np
import torch

from benchmarks import nets
from benchmarks.contestants.assignment import Assignment


def load_net(task: Assignment) -> torch.nn.Module:
    net = getattr(nets, task.net)(**task.net_args)
    net.load_state_dict(torch.load(task.weights))
    return net.to(task.device).eval()


class Executor:
    """The net as it comes, or if it is to be tuned, in channels-last and the task's precision."""

    def __init__(self, task: Assignment, at_once: int = 1) -> None:
        """`at_once` threads will call it, and share the cores."""
        torch.set_num_threads(max(1, torch.get_num_threads() // at_once))
        layout = torch.preserve_format if task.executor == "stock" else torch.channels_last_3d
        self._form = {"dtype": getattr(torch, task.precision), "memory_format": layout}
        self._net, self._device = load_net(task).to(**self._form), task.device

    @torch.inference_mode()
    def probabilities(self, windows: torch.Tensor) -> torch.Tensor:
        return self._net(windows.to(**self._form)).float()

    @torch.inference_mode()
    def predict(self, raw: np.ndarray) -> np.ndarray:
        """Run the net on uint8 z, y, x, and return uint8 c, z, y, x."""
        tile = torch.from_numpy(raw).to(self._device)[None, None] / 255
        return self.probabilities(tile)[0].mul_(255).round_().to(torch.uint8).cpu().numpy()
