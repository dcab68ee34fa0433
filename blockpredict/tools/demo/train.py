"""Trains the demo's U-Net: `python -m blockpredict.tools.demo.train`."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from blockpredict.tools.demo.cells import Cells, make_cells
from blockpredict.tools.demo.unet import UNet

CONTEXT = 8
SEEDS = (1, 2, 3, 4)  # the demo's own volume, seed 0, is never trained on
_PATCH = 40
_BATCH = 2


def train(net: UNet, volumes: Sequence[Cells], steps: int) -> Iterator[float]:
    """Trains `net` in place, and yields the loss of each step."""
    rng = np.random.default_rng(0)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps)
    for _ in range(steps):
        raw, boundaries = _batch(volumes, rng)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(net(raw), boundaries)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.item()


def _batch(volumes: Sequence[Cells], rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    raws, labels = [], []
    for index in rng.integers(len(volumes), size=_BATCH):
        cells = volumes[index]
        # Zeros beyond the faces, as in prediction, or the net would take them for membrane.
        padded = np.pad(cells.raw, CONTEXT)
        corner = [rng.integers(size - _PATCH + 1) for size in padded.shape]
        raws.append(padded[tuple(slice(c, c + _PATCH) for c in corner)])
        labels.append(cells.boundaries[tuple(slice(c, c + _PATCH - 2 * CONTEXT) for c in corner)])
    raw, boundaries = (torch.from_numpy(np.stack(x)[:, None]).float() for x in (raws, labels))
    return raw / 255, boundaries


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("unet.safetensors"))
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)  # the order of sums, and so the weights, depend on the thread count
    torch.manual_seed(0)
    net = UNet()
    volumes = [make_cells(seed, (96, 96, 96)) for seed in SEEDS]
    for step, loss in enumerate(train(net, volumes, options.steps), start=1):
        if step % 100 == 0:
            print(f"step {step} of {options.steps}: loss {loss:.4f}", flush=True)
    save_file(net.state_dict(), options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
