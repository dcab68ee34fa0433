"""Trains a demo's net: `python -m blockpredict.tools.demo.train [cells|scan]`.

With no name, it trains the U-Net that `demo` and `demo neurons` share.
"""

import argparse
import json
import pydoc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from blockpredict.tools.demo.cells import make_cells
from blockpredict.tools.demo.culture import DIAMETER, make_culture
from blockpredict.tools.demo.scan import make_scan
from blockpredict.tools.demo.unet import UNet

CONTEXT = 8
SEEDS = (1, 2, 3, 4)  # the demos' own data, seed 0, is never trained on
_HERE = Path(__file__).parent
Pair = tuple[NDArray[Any], NDArray[Any]]  # an input and its target, with channels first


def train_unet(output: Path = _HERE / "unet.safetensors", steps: int = 1200) -> None:
    net, volumes = UNet(), [make_cells(seed, (96, 96, 96)) for seed in SEEDS]
    # Zeros beyond the faces, as in prediction, or the net would take them for membrane.
    pairs = [(np.pad(each.raw, CONTEXT)[None] / 255, each.boundaries[None]) for each in volumes]
    batches = _batches(pairs, (40, 40, 40), 2)
    _fit(net, functional.binary_cross_entropy_with_logits, batches, steps, 5e-3)
    save_file(net.state_dict(), output)


def train_cellpose(output: Path = _HERE / "tutorials/cells/cellpose.pth", steps: int = 500) -> None:
    from cellpose.resnet_torch import CPnet

    def pair(image: NDArray[Any], labels: NDArray[Any]) -> Pair:
        low, high = np.percentile(image[:2], (1, 99), (1, 2), keepdims=True)
        centres = ndimage.center_of_mass(labels + 1, labels, range(labels.max() + 1))
        inward = np.moveaxis(np.array(centres)[labels], -1, 0) - np.indices(labels.shape)
        flows = 5 * inward / np.maximum(np.hypot(*inward), 1) * (labels > 0)
        return (image[:2] - low) / (high - low), np.stack([*flows, labels > 0])

    def loss(outputs: Sequence[Tensor], target: Tensor) -> Tensor:
        inside = functional.binary_cross_entropy_with_logits(outputs[0][:, 2], target[:, 2])
        return inside + functional.mse_loss(outputs[0][:, :2], target[:, :2]) / 2

    net = CPnet([2, 8, 12], 3, 3, diam_mean=float(DIAMETER))
    _fit(
        net, loss, _batches([pair(*make_culture(s, 256)) for s in SEEDS], (48, 48), 6), steps, 2e-2
    )
    torch.save(net.state_dict(), output)


def train_nnunet(
    output: Path = _HERE / "tutorials/scan/nnunet/fold_0/checkpoint_final.pth", steps: int = 500
) -> None:
    from dynamic_network_architectures.architectures import unet

    plans = json.loads((_HERE / "tutorials/scan/nnunet/plans.json").read_text())
    own, ct = (
        plans["configurations"]["3d_fullres"],
        plans["foreground_intensity_properties_per_channel"]["0"],
    )
    options = own["architecture"]["arch_kwargs"]
    options |= {
        key: pydoc.locate(options[key]) for key in own["architecture"]["_kw_requires_import"]
    }

    def pair(image: NDArray[Any], labels: NDArray[Any]) -> Pair:
        # The scans that it will see are finer, so resampling takes some of their noise away.
        image = ndimage.gaussian_filter(image, (0, 0.35, 0.35))
        clipped = image.clip(ct["percentile_00_5"], ct["percentile_99_5"])
        return (clipped[None] - ct["mean"]) / ct["std"], labels[None]

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels[:, 0].long(), torch.tensor([1.0, 2, 4, 2]))

    net = unet.PlainConvUNet(1, num_classes=4, **options)
    pairs = [pair(*make_scan(seed, own["spacing"])) for seed in SEEDS]
    _fit(net, loss, _batches(pairs, own["patch_size"], 2), steps, 3e-2)
    trained = {
        "trainer_name": "nnUNetTrainerNoMirroring",
        "init_args": {"configuration": "3d_fullres"},
    }
    torch.save(trained | {"network_weights": net.state_dict()}, output)


def _batches(pairs: Sequence[Pair], patch: Sequence[int], size: int) -> Iterator[list[Tensor]]:
    """Yield random patches. A target that is smaller than its input gives a smaller patch."""
    rng = np.random.default_rng(0)
    while True:
        cuts = []
        for pair in (pairs[index] for index in rng.integers(len(pairs), size=size)):
            spare = np.subtract(pair[0].shape[1:], patch)
            begin = np.array([rng.integers(n + 1) for n in spare])
            cuts.append([a[:, *map(slice, begin, begin + a.shape[1:] - spare)] for a in pair])
        yield [torch.from_numpy(np.stack(each)).float() for each in zip(*cuts, strict=True)]


def _fit(
    net: torch.nn.Module,
    loss_of: Callable[[Any, Tensor], Tensor],
    batches: Iterator[list[Tensor]],
    steps: int,
    rate: float,
) -> None:
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=rate, total_steps=steps)
    for step, (given, target) in zip(range(1, steps + 1), batches, strict=False):
        loss = loss_of(net(given), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.4f}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    trainers = {None: train_unet, "cells": train_cellpose, "scan": train_nnunet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=["cells", "scan"])
    parser.add_argument("--steps", type=int, default=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, default=argparse.SUPPRESS)
    options = vars(parser.parse_args(arguments))

    torch.set_num_threads(1)  # the order of sums, and so the weights, depend on the thread count
    torch.manual_seed(0)
    trainers[options.pop("name")](**options)


if __name__ == "__main__":
    main()
