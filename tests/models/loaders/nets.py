"""Small nets for the loaders' tests. This file also serves as a `model.factory`."""

import torch
from torch import nn
from torch.nn import functional


class UNet(nn.Module):
    """Padded, with a step of 2."""

    def __init__(self, ndim=2, channels=1):
        super().__init__()
        conv, norm, pool = (
            getattr(nn, f"{name}{ndim}d") for name in ("Conv", "BatchNorm", "MaxPool")
        )
        self.down = nn.Sequential(conv(channels, 4, 3, padding=1), norm(4), nn.Tanh(), nn.Dropout())
        self.bottom = nn.Sequential(pool(2), conv(4, 4, 3, padding=1), nn.Upsample(scale_factor=2))
        self.head = conv(8, 2, 1)

    def forward(self, x):
        x = self.down(x)
        return self.head(torch.cat([x, self.bottom(x)], 1))


class Cropping(nn.Module):
    """Valid, with a crop that is worked out from shapes."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(
            nn.AvgPool2d(2), nn.Conv2d(1, 2, 3), nn.ConvTranspose2d(2, 1, 2, 2)
        )

    def forward(self, x):
        y = self.inner(x)
        top, left = (x.shape[2] - y.shape[2]) // 2, (x.shape[3] - y.shape[3]) // 2
        return y + x[:, :, top : top + y.shape[2], left : left + y.shape[3]]


class TwoByTwo(nn.Module):
    """A net with two inputs and two outputs."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3)

    def forward(self, raw, other):
        y = self.conv(torch.cat([raw, 2 * other], 1))
        return y, y[:, :1].sigmoid()


class BakedIn(nn.Module):
    """Leaves a device and a dtype in a trace or an export."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)

    def forward(self, x):
        y = self.conv(x.to(self.conv.weight.dtype))
        return y + torch.ones(1, 2, 1, 1, device=x.device, dtype=x.dtype)


class WithConstant(BakedIn):
    """A net that holds a tensor as a plain attribute."""

    def __init__(self):
        super().__init__()
        self.gain = torch.tensor([2.0, 3.0]).view(2, 1, 1)

    def forward(self, x):
        return self.conv(x) * self.gain


class ChannelsLast(nn.Module):
    """As tf2onnx writes a Keras net, which reshapes where there is a single channel."""

    def __init__(self, net, reshape=False):
        super().__init__()
        self.net, self.reshape = net, reshape

    def forward(self, x):
        space = range(1, x.ndim - 1)
        x = x.reshape(-1, 1, *x.shape[1:-1]) if self.reshape else x.permute(0, x.ndim - 1, *space)
        return functional.elu(self.net(x).permute(0, *range(2, x.ndim), 1))


def trained(factory=UNet, seed=0, **args):
    """In eval mode, with every weight and statistic away from its initial value."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        net = factory(**args)
        for buffer in net.buffers():
            if buffer.is_floating_point():
                buffer.uniform_(0.5, 1.5)
    return net.eval().requires_grad_(False)


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))
