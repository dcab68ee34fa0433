"""Convolutions with fixed weights, each in the form that is fastest on its device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from blockpredict.config import Precision
from blockpredict.engine.kernels import fast_convolutions


def make_convolution(
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    precision: Precision,
) -> Callable[[Tensor], Tensor]:
    """Return a function that convolves a batch in 2D or 3D, like `torch.conv3d`.

    Its input has the weight's dtype and device, and any strides. Its result is a new tensor.
    """
    convolve = torch.conv3d if weight.ndim == 5 else torch.conv2d
    layout = torch.channels_last_3d if weight.ndim == 5 else torch.channels_last
    weight = weight.detach().contiguous(memory_format=layout)
    stride, padding, dilation = list(stride), list(padding), list(dilation)

    def direct(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=layout)
        with fast_convolutions(weight.device):
            return convolve(x, weight, bias, stride, padding, dilation, groups)

    return direct


@torch.no_grad()
def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals this one and then a BatchNorm."""
    wide = (None if t is None else t.float() for t in (gamma, beta))
    folded = torch.nn.utils.fuse_conv_bn_weights(
        weight.float(),
        None if bias is None else bias.float(),
        mean.float(),
        var.float(),
        eps,
        *wide,
    )
    return folded[0].detach().to(weight.dtype), folded[1].detach().to(weight.dtype)
