"""A Cellpose 3 file as a 2D model that returns flows and a logit."""

import itertools
import math
import re
from pathlib import Path

import torch
from torch import Tensor

from blockpredict.config import ModelConfig, NormalizeConfig
from blockpredict.errors import ConfigError, ModelError
from blockpredict.models.digest import digest_of, digest_of_state
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.cellpose.package import net_class
from blockpredict.models.loaders.in_memory import refuse_non_finite
from blockpredict.models.loaders.pytorch.checkpoint import read_state
from blockpredict.models.loaders.pytorch.weights import load_weights
from blockpredict.models.recipe import Recipe

_KEY = "model.file"
_WINDOW, _OVERLAP, _PERCENTILES = 224, 0.1, (1, 99)
_USUAL_DIAMETER, _NUCLEI_DIAMETER = 30.0, 17.0
_DIAMETERS = ("diam_mean", "diam_labels")  # that old files lack
_FIRST_KERNEL = "downsample.down.res_down_{}.conv.conv_0.2.weight"


class Flows(torch.nn.Module):
    """Returns the net's flows along y and x, and its logit. Channels that the input lacks are 0.

    For three planes it puts a channel for z in front. Cellpose sums the planes where we take their
    mean, so each channel is multiplied by the number of planes that give it.
    """

    def __init__(self, net: torch.nn.Module, channels: int, is_3d: bool) -> None:
        super().__init__()
        self.net, self._channels, self._is_3d = net, channels, is_3d

    def forward(self, x: Tensor) -> Tensor:
        lacking = [torch.zeros_like(x[:, :1])] * (self._channels - x.shape[1])
        result: Tensor = self.net(torch.cat([x, *lacking], 1))[0]
        if not self._is_3d:
            return result
        flows, logit = result[:, :2], result[:, 2:]
        return torch.cat([torch.zeros_like(logit), 2 * flows, 3 * logit], 1)


def load(config: ModelConfig, device: str) -> LoadedModel:
    path, is_3d = str(config.file), len(config.planes) == 3
    if not is_3d and config.planes not in ((), ("yx",)):
        raise ConfigError(
            f"model.planes is [{', '.join(config.planes)}], but Cellpose's 3D flows take all three "
            "planes. Set it to [yx, zx, zy], or remove it to run on each section."
        )
    state = _state(path)
    widths, diameter = _widths(path, state), _diameter(path, state)
    net = net_class()(widths, nout=3, sz=3, diam_mean=diameter)
    net.make_style.avg_pool = _mean_of_window
    advice = "Only the residual U-Net of Cellpose 3 is supported."
    load_weights(net, path, _KEY, may_lack=_DIAMETERS, advice=advice)
    refuse_non_finite(net, f"{_KEY}: {path}")
    return LoadedModel(
        members=(Flows(net, widths[0], is_3d).eval(),),
        digest=digest_of(digest_of_state(net), diameter),
        kind="Cellpose model",
        files=frozenset({Path(path)}),
        ndim=2,
        input_shape=(_WINDOW, _WINDOW),
        recipe=Recipe(
            normalize=NormalizeConfig.model_validate({"percentiles": _PERCENTILES}),
            overlap=_OVERLAP,
            windows="cellpose",
            vectors={"z": (0,), "y": (1,), "x": (2,)} if is_3d else {"y": (0,), "x": (1,)},
            most_channels=widths[0],
            diameter=diameter,
            labels_diameter=float(state.get("diam_labels", diameter)),
            is_on_input_grid=True,
            knows_axes=True,
        ),
    )


def trained_diameter(config: ModelConfig) -> float:
    return _diameter(str(config.file), _state(str(config.file)))


def _mean_of_window(x: Tensor, kernel_size: object) -> Tensor:
    """The net's pooling with a kernel of its whole input, in a form that tracing follows."""
    return x.mean((2, 3), keepdim=True)


def _state(path: str) -> dict[str, Tensor]:
    """Read the weights of a U-Net. Refuse Cellpose's other nets."""
    state = {name.removeprefix("module."): v for name, v in read_state(path, _KEY).items()}
    if _FIRST_KERNEL.format(0) in state and "output.2.weight" in state:
        return state
    if "W2" in state:
        kind = "a transformer of Cellpose 4 (Cellpose-SAM or CPDINO)"
    elif any(name.startswith("encoder.") for name in state):
        kind = "a transformer of Cellpose 3"
    else:
        kind = "not laid out as Cellpose 3 saves its residual U-Net"
    raise ModelError(
        f"{_KEY}: {path} is {kind}, which is not supported. Give a U-Net of Cellpose 3, such as "
        "cyto3; or call Cellpose itself from a function, with `segment: {method: custom}`."
    )


def _widths(path: str, state: dict[str, Tensor]) -> list[int]:
    """Return the number of the net's input channels, and of each level's."""
    names = itertools.takewhile(state.__contains__, map(_FIRST_KERNEL.format, itertools.count()))
    kernels, outputs = [state[name] for name in names], len(state["output.2.weight"])
    if outputs != 3 or kernels[0].ndim != 4:
        raise ModelError(
            f"{_KEY}: {path} is a {kernels[0].ndim - 2}D net with {outputs} output channel(s), "
            "as for restoration or Omnipose, but flows and a logit are 3 channels in 2D. Give a "
            "model that segments, such as cyto3."
        )
    return [kernels[0].shape[1], *map(len, kernels)]


def _diameter(path: str, state: dict[str, Tensor]) -> float:
    """Return the pixels to which cells were resized in training."""
    if re.search(r"nucleitorch_\d$", path):  # Cellpose too knows this one only by its name
        return _NUCLEI_DIAMETER
    diameter = float(state.get("diam_mean", _USUAL_DIAMETER))
    if not 0 < diameter < math.inf:
        raise ModelError(f"{_KEY}: {path} has a diam_mean of {diameter:g}. Train or save it again.")
    return diameter
