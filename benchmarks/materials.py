"""A job's files: its volume, its weights and its blockpredict config."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr

from benchmarks import nets
from benchmarks.contestants.assignment import CODEC
from benchmarks.jobs import Job, Shape
from blockpredict.tools.demo.cells import make_cells

# Primes, so that a tile in the wrong place can't land on the same content.
_PATTERN_SHAPE = (97, 191, 193)
_CHUNK = 128


@dataclass(frozen=True)
class Materials:
    """The paths of a job's volume and weights."""

    job: Job
    volume: Path
    weights: Path
    pickled_net: Path  # the same net as a whole module, which volara needs

    def write_config(self, path: Path, output: Path, **model: Any) -> Path:
        """Write the job's config, with the given `model` keys and defaults for the rest."""
        config = {
            "model": {
                "factory": f"{nets.__file__}:UNet",
                "args": self.job.net_args,
                "weights": str(self.weights),
                **model,
            },
            "input": str(self.volume),
            "output": {"path": str(output), "dtype": "uint8"},
            # One worker is the default too, except on a machine with several GPUs.
            "workers": {"device": self.job.device, "count": 1},
        }
        path.write_text(json.dumps(config, indent=2))  # JSON is YAML
        return path


def write_materials(job: Job, folder: Path) -> Materials:
    folder = folder.resolve()
    materials = Materials(
        job, folder / "input.zarr" / "raw", folder / "weights.pt", folder / "net.pt"
    )
    write_volume(materials.volume, job.shape)
    net = random_net(job)
    torch.save(net.state_dict(), materials.weights)
    torch.save(net, materials.pickled_net)
    return materials


def write_volume(path: Path, shape: Shape) -> None:
    """Write the demo's cells, repeated to fill `shape`, as an array in a zarr 2 group."""
    array = zarr.open_group(path.parent, zarr_format=2).create_array(
        path.name,
        shape=shape,
        dtype="uint8",
        chunks=tuple(min(size, _CHUNK) for size in shape),
        compressors=CODEC,
        attributes={
            "voxel_size": [1, 1, 1],
            "resolution": [1, 1, 1],
            "offset": [0, 0, 0],
            "axis_names": ["z", "y", "x"],
            "units": ["nm", "nm", "nm"],
        },
    )
    pattern = make_cells(shape=_PATTERN_SHAPE).raw
    for corner in itertools.product(*(range(0, size, _CHUNK) for size in shape)):
        box = tuple(slice(c, min(c + _CHUNK, n)) for c, n in zip(corner, shape, strict=True))
        array[box] = _repeated(pattern, box)


def random_net(job: Job) -> nets.UNet:
    # Some tens of voxels each way, so that the outputs' statistics are worth scaling by.
    tile = tuple(step * -(-24 // step) for step in job.step)
    box = tuple(slice(0, size) for size in job.input_shape(tile))
    sample = torch.from_numpy(_repeated(make_cells(shape=_PATTERN_SHAPE).raw, box))
    net = nets.UNet(**job.net_args)
    nets.randomize(net, sample[None, None] / 255)
    return net.eval()


def _repeated(pattern: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    indices = (np.arange(s.start, s.stop) % n for s, n in zip(box, pattern.shape, strict=True))
    return pattern[np.ix_(*indices)]
