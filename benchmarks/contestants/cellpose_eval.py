"""Cellpose's own `eval` on the CPU: `MODEL IMAGE LABELS OPTIONS [FLOWS]`, with options as JSON."""

import json
import sys

import numpy as np
import tifffile
import torch
from cellpose.models import CellposeModel
from cellpose.resnet_torch import CPnet


def load(path: str) -> CellposeModel:
    """Load a net of any widths. Cellpose itself builds only 32 to 256."""
    state, model = torch.load(path, weights_only=True), CellposeModel()
    kernels = [state[f"downsample.down.res_down_{n}.conv.conv_0.2.weight"] for n in range(4)]
    model.net, model.net_ortho = CPnet([2, *map(len, kernels)], 3, 3, mkldnn=model.mkldnn), None
    model.net.load_state_dict(state)
    padding = (0, 256 - len(kernels[-1]))
    model.net.register_forward_hook(lambda _, __, y: (y[0], torch.nn.functional.pad(y[1], padding)))
    return model


def main(model: str, image: str, labels: str, options: str, flows: str | None = None) -> None:
    found = load(model).eval(tifffile.imread(image), channels=[0, 0], **json.loads(options))
    tifffile.imwrite(labels, found[0], compression="zstd")
    if flows:
        np.save(flows, np.concatenate([found[1][1], found[1][2][None]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
