"""The settings of a contestant's script, and the steps that all the scripts share."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numcodecs
import zarr

CODEC = {"id": "zstd", "level": 1}  # blockpredict's default


@dataclass(frozen=True)
class Assignment:
    """The files, net, device and tiling that a contestant's script must use."""

    volume: str
    output: str
    weights: str
    pickled_net: str
    onnx_net: str | None
    net: str  # its name in `nets`
    net_args: dict[str, Any]
    device: str
    executor: str  # "stock" torch, tuned "torch", or "openvino"
    precision: str
    context: list[int]
    tile: list[int]  # of the output
    parallel: int  # tiles in flight, which share the cores
    overlap: float | None  # of blended windows

    @classmethod
    def from_command_line(cls) -> Self:
        return cls(**json.loads(sys.argv[1]))

    @property
    def channels(self) -> int:
        return self.net_args["outputs"]

    @property
    def input_shape(self) -> list[int]:
        return [size + 2 * side for size, side in zip(self.tile, self.context, strict=True)]

    def make_executor(self, at_once: int = 1) -> Any:
        """Import only the one that is asked for, so that no contestant waits for the other."""
        if self.executor == "openvino":
            from benchmarks.contestants.openvino_executor import Executor
        else:
            from benchmarks.contestants.torch_executor import Executor
        return Executor(self, at_once)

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
