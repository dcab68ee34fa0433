"""A kind of model file with its own normalisation and windows, in one file."""

import json
from pathlib import Path

import torch

from blockpredict.config import NormalizeConfig
from blockpredict.models.digest import digest_of_files
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.model_file import Loader
from blockpredict.models.recipe import Recipe

LOADER = Loader("a toy model", lambda file: file.path.suffix == ".toy", f"{__name__}:load")


class Centring(torch.nn.Module):
    """Subtracts each window's mean, so the result shows where the windows lay."""

    def forward(self, x):
        return x - x.mean((2, 3, 4), keepdim=True)


def load(config, device):
    path = Path(config.file)
    given = json.loads(path.read_text())
    normalize = NormalizeConfig(mean=given["mean"], std=given["std"])
    return LoadedModel(
        members=(Centring(),),
        digest=digest_of_files([path]),
        kind="toy",
        files=frozenset([path]),
        input_shape=tuple(given["window"]),
        abilities=frozenset(["compile"]),
        recipe=Recipe(normalize=normalize, overlap=given["overlap"]),
    )
