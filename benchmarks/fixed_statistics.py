"""Compares the Dice of `model.statistics: tile` and `fixed`, on nets that it trains.

python -m benchmarks.fixed_statistics data.zarr/raw data.zarr/labels

Both are zarr arrays of z, y, x: uint8 voxels, and labels that are not 0 on the foreground. The last
fifth of the sections is held out, and the section before it is unused.
"""

import argparse
import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
import zarr
from torch import Tensor, nn
from torch.nn import functional

import blockpredict
from benchmarks.environments import WORK_FOLDER

PATCH, BATCH, WIDTHS = 96, 4, (8, 16, 32)
NORMS: dict[str, Callable[[int], nn.Module]] = {
    "InstanceNorm": functools.partial(nn.InstanceNorm2d, affine=True),
    "GroupNorm": functools.partial(nn.GroupNorm, 4),
}
SETTINGS: dict[str, dict[str, Any]] = {"tile": {"overlap": 0.5}, "fixed": {"statistics": "fixed"}}


class UNet(nn.Module):
    """A padded 2D U-Net, with a norm after each convolution."""

    def __init__(self, norm: Callable[[int], nn.Module], inputs: int = 1, level: int = 0) -> None:
        super().__init__()

        def layer(before: int, after: int) -> list[nn.Module]:
            return [nn.Conv2d(before, after, 3, padding=1), norm(after), nn.LeakyReLU()]

        width = WIDTHS[level]
        self.before = nn.Sequential(*layer(inputs, width), *layer(width, width))
        self.below = None
        if level + 1 < len(WIDTHS):
            up = nn.ConvTranspose2d(WIDTHS[level + 1], width, 2, 2)
            self.below = nn.Sequential(nn.MaxPool2d(2), UNet(norm, width, level + 1), up)
            head = [] if level else [nn.Conv2d(width, 1, 1)]
            self.after = nn.Sequential(*layer(2 * width, width), *head)

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        return x if self.below is None else self.after(torch.cat([x, self.below(x)], 1))


def trained(norm: str, seed: int, raw: np.ndarray, labels: np.ndarray, steps: int) -> UNet:
    """Train on random mirrored patches, or load what an earlier call has trained."""
    torch.manual_seed(seed)
    net, random = UNet(NORMS[norm]), np.random.default_rng(seed)
    pairs = np.stack([raw / 255, labels]).astype(np.float32)
    data = xxhash.xxh3_64_hexdigest(pairs.tobytes())
    file = WORK_FOLDER / "fixed_statistics" / f"{norm}-{seed}-{steps}-{data}.pt"
    if file.exists():
        net.load_state_dict(torch.load(file))
        return net
    optimizer = torch.optim.Adam(net.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        corners = random.integers(0, np.subtract(raw.shape, (0, PATCH, PATCH)), (BATCH, 3))
        patches = np.stack([pairs[:, z, y : y + PATCH, x : x + PATCH] for z, y, x in corners])
        mirrors = [axis for axis in (2, 3) if random.integers(2)]
        voxels, truth = torch.from_numpy(patches).flip(mirrors).split(1, 1)
        logits = net(voxels)
        overlap = 2 * (logits.sigmoid() * truth).sum() / (logits.sigmoid().sum() + truth.sum())
        optimizer.zero_grad()
        (functional.binary_cross_entropy_with_logits(logits, truth) - overlap).backward()
        optimizer.step()
        rates.step()
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(net.state_dict(), file)
    return net


def cases(raw: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray, bool]]:
    """Yield each volume's name, its voxels, where it has tissue, and whether that is the mask."""
    yield "Tissue only", raw, np.ones(raw.shape, bool), False
    tissue = np.zeros(raw.shape, bool)
    tissue[..., : raw.shape[-1] // 2] = True
    # As bright as the brightest cytoplasm, with a tenth of the tissue's contrast.
    noise = np.random.default_rng(0).normal(np.percentile(raw, 90), raw.std() / 10, raw.shape)
    for name, empty in (("zeros", 0), ("resin", noise.clip(0, 255))):
        voxels = np.where(tissue, raw, empty).astype(np.uint8)
        yield f"Half {name}", voxels, tissue, False
        yield f"Half {name}, masked", voxels, tissue, True


def predicted(net: UNet, voxels: np.ndarray, mask: np.ndarray | None, setting: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        keys = {"input_shape": (PATCH, PATCH), "activation": "sigmoid", **SETTINGS[setting]}
        blockpredict.predict(net, voxels, path := f"{folder}/out.zarr/p", mask=mask, **keys)
        return np.asarray(zarr.open_array(path)[0]) > 0.5


def dice(found: np.ndarray, truth: np.ndarray) -> float:
    return float(2 * (found & truth).sum() / (found.sum() + truth.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw")
    parser.add_argument("labels")
    parser.add_argument("--norms", nargs="+", choices=NORMS, default=list(NORMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    raw, labels = (np.asarray(zarr.open_array(p, mode="r")) for p in (options.raw, options.labels))
    labels, held = labels > 0, len(raw) - len(raw) // 5
    header = [
        f"{what}: {setting}" for what in ("Dice in tissue", "Overall") for setting in SETTINGS
    ]
    print("| Norm | Volume |", " | ".join(header), "| Labels changed in tissue |")
    print("|---" * 7 + "|")
    for norm in options.norms:
        rows: dict[str, list[list[float]]] = defaultdict(list)
        for seed in range(options.seeds):
            net = trained(norm, seed, raw[: held - 1], labels[: held - 1], options.steps)
            for name, voxels, tissue, is_masked in cases(raw[held:]):
                truth, mask = labels[held:] & tissue, tissue if is_masked else None
                both = [predicted(net, voxels, mask, setting) for setting in SETTINGS]
                scores = [dice(found & part, truth) for part in (tissue, True) for found in both]
                rows[name].append([*scores, np.not_equal(*both)[tissue].mean()])
        for name, seeds in rows.items():
            *scores, changed = np.transpose(seeds)
            cells = [f"{each.mean():.3f} ± {np.ptp(each) / 2:.3f}" for each in scores]
            print(
                f"| {norm} | {name} |", " | ".join(cells), f"| {changed.mean():.1%} |", flush=True
            )


if __name__ == "__main__":
    main()
