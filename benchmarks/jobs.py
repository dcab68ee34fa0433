"""The benchmark's jobs: the volume and net that every contestant is given."""

import math
from dataclasses import dataclass, replace
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Job:
    """A uint8 volume and a net of `nets`. Shapes are z, y, x, and a tile counts by its output."""

    name: str
    shape: Shape  # a multiple of the step, or gunpowder's last tile would leave the pooling grid
    fmaps: int
    factor: int
    downsampling: tuple[Shape, ...]
    outputs: int
    context: Shape  # for the bare loop and the peers; blockpredict is not told
    usual_tile: Shape
    contestants: tuple[str, ...]  # unless others are chosen
    device: str = "cpu"
    net: str = "UNet"
    overlap: float | None = None  # for a net that is not local, whose usual tiles are blended

    @property
    def window(self) -> Shape | None:
        """The tile on which the result depends, if there is one."""
        return self.usual_tile if self.overlap else None

    @property
    def net_args(self) -> dict[str, Any]:
        return {
            "fmaps": self.fmaps,
            "factor": self.factor,
            "downsampling": [list(level) for level in self.downsampling],
            "outputs": self.outputs,
        }

    @property
    def step(self) -> Shape:
        return tuple(math.prod(axis) for axis in zip(*self.downsampling, strict=True))

    def input_shape(self, tile: Shape) -> Shape:
        return tuple(size + 2 * side for size, side in zip(tile, self.context, strict=True))

    def tile_count(self, tile: Shape) -> int:
        return math.prod(math.ceil(n / size) for n, size in zip(self.shape, tile, strict=True))


_FLOAT32, _BFLOAT16 = ("torch", "openvino"), ("bfloat16", "torch-bfloat16", "openvino-bfloat16")
_VALID = ("default", "release", *_FLOAT32, *_BFLOAT16, "int8")

SMALL = Job(
    name="small",
    shape=(340, 340, 340),
    fmaps=12,
    factor=3,
    downsampling=((2, 2, 2), (2, 2, 2)),
    outputs=3,
    context=(20, 20, 20),
    usual_tile=(68, 68, 68),
    contestants=(*_VALID, "tiles", "volara", "gunpowder", "dask"),
)
PRODUCTION = Job(
    name="production",
    shape=(36, 324, 324),
    fmaps=12,
    factor=5,
    downsampling=((1, 3, 3), (1, 3, 3), (3, 3, 3)),
    outputs=13,
    context=(21, 134, 134),
    usual_tile=(36, 162, 162),
    contestants=SMALL.contestants,
)
PRODUCTION_LARGE = replace(
    PRODUCTION,
    name="production-large",
    shape=(72, 648, 648),
    contestants=(*_VALID, "gunpowder", "dask"),
)
PADDED = Job(
    name="padded",
    shape=(256, 512, 512),
    fmaps=16,
    factor=2,
    downsampling=((2, 2, 2),) * 4,
    outputs=2,
    context=(0, 0, 0),
    usual_tile=(96, 96, 96),
    contestants=("default", "release", *_FLOAT32, *_BFLOAT16, "tiles", "monai"),
    net="padded_unet",
)
INSTANCE = replace(
    PADDED,
    name="instance",
    shape=(240, 480, 480),
    contestants=("default", "release", *_FLOAT32, *_BFLOAT16, "fixed", "monai"),
    net="instance_unet",
    overlap=0.5,
)
GPU = Job(
    name="gpu",
    shape=(1152, 1152, 1152),
    fmaps=12,
    factor=6,
    downsampling=((2, 2, 2), (2, 2, 2), (3, 3, 3)),
    outputs=3,
    context=(62, 62, 62),
    usual_tile=(144, 144, 144),
    contestants=("bare", "default", "tiles", "float16", "float16-tiles", "bfloat16"),
    device="cuda",
)
JOBS = {job.name: job for job in (SMALL, PRODUCTION, PRODUCTION_LARGE, PADDED, INSTANCE, GPU)}


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))
