"""What each net of the zoo needs, worked out from its layers, and a pass that uses only that."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

import blockpredict
from blockpredict.engine import memory
from tests.jobs import noise, write_volume
from tests.models import zoo


@dataclass(frozen=True)
class Case:
    """Each figure is for z, y, x, or for all the axes of the net."""

    context: int | tuple  # in front
    step: int | tuple = 1
    crops: tuple = (0, 0)  # the padding that it needs in front and behind
    accepts: tuple = ()  # (modulus, remainder) of input sizes. Default: multiples of the step
    scale: float | tuple = 1
    ndim: int = 2
    skips: int = 0  # outputs that lie in front of the volume
    select: int | str | None = None
    inputs: int = 1
    measured: bool = False  # the plan's context may then be a little larger
    shape: tuple = field(default=(3, 37, 45))

    def in_3d(self, value, flat):
        value = value if isinstance(value, tuple) else (value,) * self.ndim
        return (flat, *value)[-3:]


def valid(crop, *args, **options):
    return Case(crop, *args, crops=(crop, crop), **options)


LOCAL = {
    "valid": valid(2),
    "valid U-Net": valid(4, 2),
    "padded U-Net": Case(5, 2),
    "crops to its step": valid(4, 3, accepts=(3, 2)),
    "anisotropic": valid((1, 1, 2), ndim=3),
    "dilated": Case(5, crops=(3, 3)),
    "odd difference": Case(2, crops=(2, 3)),
    "even kernel": Case(3),
    "reflect": Case(5, 2),
    "one-sided reflect": Case(7),
    "strided": Case(5, 2),
    "bilinear": Case(6, 2),
    "bicubic": Case(8, 2),
    "ceil mode": Case(5, 2),
    "batch norm": Case(2),
    "residual": Case(4),
    "attention gate": Case(6, 2),
    "ConvNeXt": Case(5),
    "repeats its channel": Case(1),
    "in place": Case(3),
    "view": Case(2),
    "pads itself": Case(5, 2),
    "pads itself beyond its step": Case(5, 2, accepts=(16, 0), shape=(2, 70, 45)),
    "no channel axis": valid(1),
    "squeezes all": valid(1),
    "tuple": Case(1, 2, select=0),
    "dict": valid(1, select="affs"),
    "two inputs": valid(1, inputs=2),
    "upsampling": valid(2, scale=2, ndim=3),
    "upsampling, half a voxel": valid(2, scale=2, skips=1),
    "pixel shuffle": Case(1, scale=3),
    "downsampling": valid((2, 3, 3), (1, 2, 2), scale=(1, 0.5, 0.5), ndim=3),
    "downsampling, padded": Case(4, 2, scale=0.5),
    "unshuffle": Case(5, 2),
    "folds z": valid((0, 1, 1), ndim=3),
    "3D shuffle": valid(1, scale=2, ndim=3),
    "repeats": Case(2, scale=2),
    "windows": Case(3, 2, measured=True),
    "assigns": Case(3),
    "stale view": Case(4),
    "item": Case(3, measured=True),
    "item, dilated": Case(47, measured=True, shape=(1, 9, 260)),
    "checks its range": Case(1, measured=True),
    "unpools": Case(5, 2, measured=True),
    "numpy": Case(2, measured=True),
    "flips": Case(5, 2, measured=True),
}


def whole_pass(net, raws, case, normalize=lambda values: values / 255):
    """`raws` are (z, y, x). A 2D net is given one section at a time."""
    shape, scales = raws[0].shape, case.in_3d(case.scale, 1)
    modulus, remainder = case.accepts or (case.step, 0)
    befores, afters = (case.in_3d(crop, 0) for crop in case.crops)
    axes = zip(shape, befores, afters, case.in_3d(modulus, 1), strict=True)
    widths = [(a, b + (remainder - n - a - b) % m) for n, a, b, m in axes]
    fed = [torch.from_numpy(normalize(np.pad(raw, widths).astype(float))).float() for raw in raws]

    def forward(*inputs):
        with torch.no_grad():
            result = net(*(x.clone()[None, None] for x in inputs))
        result = result if case.select is None else result[case.select]
        return result.reshape(-1, *result.shape[-case.ndim :])

    if case.ndim == 2:
        result = torch.stack([forward(*sections) for sections in zip(*fed, strict=True)], 1)
    else:
        result = forward(*fed)
    kept = zip(case.in_3d(case.skips, 0), shape, scales, strict=True)
    return result[:, *(slice(k, k + math.ceil(n * scale)) for k, n, scale in kept)].numpy()


def from_zoo(name, **settings):
    return {"factory": f"{zoo.__file__}:build", "args": {"name": name}, **settings}


def limit_tiles(monkeypatch, voxels):
    monkeypatch.setattr(memory, "most_tile_voxels", lambda *_: voxels)


def prepare(job, case):
    """Several blocks whose edges are on no net's grid. Returns the raw inputs."""
    job.set_raw(noise(case.shape))
    job.settings["blocks"]["shape"] = [
        math.ceil(n * scale * 0.55) | 1
        for n, scale in zip(case.shape, case.in_3d(case.scale, 1), strict=True)
    ]
    job.settings["output"]["select"] = case.select
    if case.inputs == 1:
        return [job.raw]
    other = noise(case.shape, seed=1)
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}
    job.settings["input"] = [str(job.input), write_volume(job.folder / "b.zarr", other, **placed)]
    return [job.raw, other]


def assert_planned(job, case):
    plan = blockpredict.plan(job.config)
    assert plan.exact, plan.why_inexact
    assert plan.blocks > 1
    assert plan.step == case.in_3d(case.step, 1)
    spare = np.subtract(plan.context, case.in_3d(case.context, 0))
    assert ((spare >= 0) & (spare <= np.multiply(plan.step, case.measured))).all(), plan.context
    assert any("measured" in note for note in plan.notes) == case.measured
    return plan
