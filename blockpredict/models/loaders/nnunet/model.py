"""Loading the folds of a results folder as an ensemble that takes z, y, x."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.models.digest import digest_of, digest_of_state
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.in_memory import refuse_non_finite
from blockpredict.models.loaders.nnunet.architecture import build_net
from blockpredict.models.loaders.nnunet.folder import KEY, read_folder, training_of, understood
from blockpredict.models.loaders.pytorch.weights import load_weights
from blockpredict.models.recipe import Classes, Recipe

_OVERLAP = 0.5


class Transposed(torch.nn.Module):
    """Runs a net whose axes are others than the input's. A 2D net gets one section at a time."""

    def __init__(self, net: torch.nn.Module, order: Sequence[int], is_2d: bool) -> None:
        super().__init__()
        self.net, self._is_2d = net, is_2d
        self._there = [0, 1, *(2 + axis for axis in order)]
        self._back = [self._there.index(axis) for axis in range(len(self._there))]

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(self._there)
        result: Tensor = self.net(x.squeeze(2)).unsqueeze(2) if self._is_2d else self.net(x)
        return result.permute(self._back)


def load(config: ModelConfig, device: str) -> LoadedModel:
    folder = read_folder(config)
    with understood(folder.path):
        nets = [build_net(folder, config.trainer or folder.trainer) for _ in folder.checkpoints]
        if len(set(map(training_of, folder.checkpoints))) > 1:
            raise ModelError(
                f"{KEY}: the folds of {folder.path} differ in trainer, configuration or mirroring. "
                "Choose some that belong together, with model.folds."
            )
        axes, order = folder.axes, folder.plans["transpose_forward"]
        sides = dict(zip(axes, folder.configuration["patch_size"], strict=True))
        flips = tuple("zyx"[n] for n in sorted(axes[axis] for axis in folder.mirror_axes))
        classes = Classes(folder.region_labels)
        advice = "Restore the plans.json and dataset.json that it was trained with."
    for net, checkpoint in zip(nets, folder.checkpoints, strict=True):
        load_weights(net, str(checkpoint), KEY, advice=advice)
        refuse_non_finite(net, f"{KEY}: {checkpoint}")
    # A 2D net whose sections do not lie across z is a 3D model on tiles of one section.
    ndim = 2 if sorted(axes) == [1, 2] else 3
    if axes != [0, 1, 2][-ndim:]:
        own_order = [axis - (3 - ndim) for axis in order[-ndim:]]
        nets = [Transposed(net, own_order, len(axes) < ndim) for net in nets]
    shape = tuple(sides.get(axis, 1) for axis in range(3))[-ndim:]
    prepared = folder.trained_input().hashed, (_OVERLAP, flips, classes.region_labels)
    built = folder.configuration.get("architecture"), order, shape
    return LoadedModel(
        members=tuple(net.eval() for net in nets),
        digest=digest_of([digest_of_state(net) for net in nets], prepared, built),
        kind="nnU-Net",
        files=folder.files,
        ndim=ndim,
        input_shape=shape,
        recipe=Recipe(
            overlap=_OVERLAP, windows="nnunet", flips=flips, classes=classes, knows_axes=True
        ),
    )
