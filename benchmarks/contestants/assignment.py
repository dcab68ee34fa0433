"""The settings of a contestant's script, and the steps that all the scripts share."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numcodecs
import numpy as np
import torch
import zarr

from benchmarks import nets

CODEC = {"id": "zstd", "level": 1}  # blockpredict's default


@dataclass(frozen=True)
class Assignment:
    """The files, net, device and tiling that a contestant's script must use."""

    volume: str
    output: str
    weights: str
    pickled_net: str
    net: str  # its name in `nets`
    net_args: dict[str, Any]
    device: str
    context: list[int]
    tile: list[int]  # of the output
    parallel: int  # tiles in flight, which share the cores

    @classmethod
    def from_command_line(cls) -> Self:
        return cls(**json.loads(sys.argv[1]))

    @property
    def channels(self) -> int:
        return self.net_args["outputs"]

    @property
    def input_shape(self) -> list[int]:
        return [size + 2 * side for size, side in zip(self.tile, self.context, strict=True)]

    def load_net(self) -> torch.nn.Module:
        net = getattr(nets, self.net)(**self.net_args)
        net.load_state_dict(torch.load(self.weights))
        return net.to(self.device).eval()

    def create_output(self, shape: tuple[int, ...], chunk: list[int] | None = None) -> Any:
        """Create the output array, by default with a chunk per tile. Works with zarr 2 and 3."""
        path = Path(self.output)
        version = {} if zarr.__version__.startswith("2.") else {"zarr_format": 2}
        zarr.open_group(str(path.parent), mode="a", **version)
        return zarr.create(
            store=str(path),
            shape=(self.channels, *shape),
            chunks=(self.channels, *(chunk or self.tile)),
            dtype="uint8",
            compressor=numcodecs.get_codec(CODEC),
            **version,
        )


@torch.inference_mode()
def predict(net: torch.nn.Module, raw: np.ndarray, device: str) -> np.ndarray:
    """Run the net on uint8 z, y, x, and return uint8 c, z, y, x."""
    probabilities = net(torch.from_numpy(raw).to(device)[None, None] / 255)[0]
    return (probabilities * 255).round().to(torch.uint8).cpu().numpy()
