"""MONAI's `sliding_window_inference`, on the whole volume in memory."""

import torch
import zarr
from monai.inferers import sliding_window_inference

from benchmarks.contestants.assignment import Assignment


@torch.inference_mode()
def main(task: Assignment) -> None:
    net = task.make_executor().probabilities
    blending = {"overlap": task.overlap, "mode": "gaussian"} if task.overlap else {}
    volume = zarr.open_array(task.volume, mode="r")
    raw = torch.from_numpy(volume[:]).to(task.device)[None, None] / 255
    probabilities = sliding_window_inference(raw, task.tile, task.parallel, net, **blending)[0]
    values = probabilities.mul_(255).round_().to(torch.uint8).cpu().numpy()
    task.create_output(volume.shape, list(volume.chunks))[:] = values


if __name__ == "__main__":
    main(Assignment.from_command_line())
