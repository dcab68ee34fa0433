"""A job's files: its volume, its weights and its blockpredict config."""

import itertools
import json
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr

from benchmarks import nets
from benchmarks.contestants.assignment import CODEC
from benchmarks.environments import WORK_FOLDER
from benchmarks.jobs import Job, Shape, format_shape
from blockpredict.tools.demo.cells import make_cells

# Primes, so that a tile in the wrong place can't land on the same content.
_PATTERN_SHAPE = (97, 191, 193)
CUBES = (128, 128, 128)


@dataclass(frozen=True)
class Materials:
    """The paths of a job's volume and weights."""

    job: Job
    volume: Path
    weights: Path
    pickled_net: Path  # the same net as a whole module, which volara needs

    @property
    def model(self) -> dict[str, Any]:
        """The `model` section of the job's config."""
        factory = f"{nets.__file__}:{self.job.net}"
        model = {"factory": factory, "args": self.job.net_args, "weights": str(self.weights)}
        windows = {"input_shape": self.job.window, "overlap": self.job.overlap}
        return model | windows if self.job.window else model

    @property
    def onnx_net(self) -> Path:
        """The net as an ONNX file of any shape. It is written on first use, and kept."""

        def export(folder: Path) -> None:
            net = torch.load(self.pickled_net, weights_only=False)
            example = torch.zeros(1, 1, *self.job.input_shape([2 * n for n in self.job.step]))
            names = {"input_names": ["raw"], "dynamic_axes": {"raw": dict(enumerate("nczyx"))}}
            with warnings.catch_warnings(action="ignore"):  # that the exporter is the older one
                torch.onnx.export(net, (example,), folder / "net.onnx", dynamo=False, **names)

        return _kept(f"{self.weights.parent.name}-onnx", export) / "net.onnx"

    def write_config(self, path: Path, output: Path, **model: Any) -> Path:
        """Write the job's config, with the given `model` keys and defaults for the rest."""
        config = {
            "model": self.model | model,
            "input": str(self.volume),
            "output": {"path": str(output), "dtype": "uint8", "range": [0, 1]},
            # One worker is the default too, except on a machine with several GPUs.
            "workers": {"device": self.job.device, "count": 1},
        }
        path.write_text(json.dumps(config, indent=2))  # JSON is YAML
        return path


def materials_of(job: Job) -> Materials:
    """Return the job's files. They are written on first use, and kept."""

    def write_net(folder: Path) -> None:
        net = random_net(job)
        torch.save(net.state_dict(), folder / "weights.pt")
        torch.save(net, folder / "net.pt")

    name = [job.net, job.fmaps, job.factor, *map(format_shape, job.downsampling), job.outputs]
    folder = _kept("-".join(map(str, name)), write_net)
    return Materials(job, volume_of(job.shape), folder / "weights.pt", folder / "net.pt")


def volume_of(shape: Shape, chunks: Shape = CUBES) -> Path:
    """Return a volume of this shape. It is written on first use, and kept."""
    name = f"{format_shape(shape)}-in-{format_shape(chunks)}"
    raw = "input.zarr/raw"
    return _kept(name, lambda folder: _write_volume(folder / raw, shape, chunks)) / raw


def _kept(name: str, write: Callable[[Path], None]) -> Path:
    folder = WORK_FOLDER.resolve() / "materials" / name
    if not folder.exists():
        partial = folder.with_name(f"{name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


def _write_volume(path: Path, shape: Shape, chunks: Shape) -> None:
    """Write the demo's cells, repeated to fill `shape`, as an array in a zarr 2 group."""
    array = zarr.open_group(path.parent, zarr_format=2).create_array(
        path.name,
        shape=shape,
        dtype="uint8",
        chunks=tuple(map(min, shape, chunks)),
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
    for corner in itertools.product(*map(range, (0, 0, 0), shape, chunks)):
        box = tuple(map(slice, corner, np.minimum(np.add(corner, chunks), shape)))
        array[box] = _repeated(pattern, box)


def random_net(job: Job) -> torch.nn.Module:
    # Some tens of voxels each way, so that the outputs' statistics are worth scaling by.
    tile = tuple(step * -(-(24 if any(job.context) else 96) // step) for step in job.step)
    box = tuple(slice(0, size) for size in job.input_shape(tile))
    sample = torch.from_numpy(_repeated(make_cells(shape=_PATTERN_SHAPE).raw, box))
    torch.manual_seed(0)
    net = getattr(nets, job.net)(**job.net_args)
    spread_outputs = nets.randomize if isinstance(net, nets.UNet) else nets.fit_batch_norms
    spread_outputs(net, sample[None, None] / 255)
    return net.eval()


def _repeated(pattern: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    for axis, span in enumerate(box):
        pattern = pattern.take(np.arange(span.start, span.stop) % pattern.shape[axis], axis)
    return pattern
