"""Random local nets, of every kind of layer that a sweep knows. It serves as a `model.factory`."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def _kind(name, ndim):
    return getattr(nn, f"{name}{ndim}d")


class Apply(nn.Module):
    """A function of a tensor and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def centre(x, like):
    for dim in range(2, x.ndim):
        x = x.narrow(dim, (x.shape[dim] - like.shape[dim]) // 2, like.shape[dim])
    return x


def convolution(draw, ndim, inputs, outputs, padded):
    kernel = [draw.choice([1, 3, 3]) for _ in range(ndim)]
    dilation = [draw.choice([1, 1, 1, 2]) for _ in range(ndim)]
    padding = [padded * (k // 2) * d for k, d in zip(kernel, dilation, strict=True)]
    mode = draw.choice(["zeros", "zeros", "reflect", "replicate"]) if padded else "zeros"
    groups = draw.choice([1, 1, 2]) if inputs % 2 == outputs % 2 == 0 else 1
    bias = draw.random() < 0.7
    return _kind("Conv", ndim)(inputs, outputs, kernel, 1, padding, dilation, groups, bias, mode)


def within_voxels(draw, ndim):
    norm = _kind("BatchNorm", ndim)(4, affine=draw.random() < 0.7)
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.5, 2)
    options = [
        nn.ReLU(),
        nn.LeakyReLU(0.1, inplace=True),
        nn.Sequential(nn.PReLU(init=-0.3), nn.PReLU(4)),
        nn.Sequential(norm, nn.ReLU(inplace=True)),
        nn.Sequential(nn.ELU(), norm),
        nn.Softmax(1),
        Apply(lambda x: x * x.sigmoid()),
        Apply(lambda x: torch.cat([x[:, 2:].tanh(), x[:, :2]], 1)),
        Apply(lambda x: torch.stack(x.chunk(2, 1), 2).flatten(1, 2)),
        Apply(lambda x: x - x.mean(1, keepdim=True).expand_as(x)),
        Apply(lambda x, norm: norm(x.movedim(1, -1)).movedim(-1, 1), nn.LayerNorm(4, eps=0.1)),
    ]
    return draw.choice(options)


def with_assigned_data(x):
    x = x.clone()
    x.data = x.data.clamp(max=0.5)
    return x


def without_autocast(x):
    with torch.autocast(x.device.type, enabled=False):
        return x.float().tanh()


def blurred(x):
    kernel = torch.eye(4).roll(1, 0).view(4, 4, *[1] * (x.ndim - 2))
    return (functional.conv3d if x.ndim == 5 else functional.conv2d)(x, kernel.to(x))


def weighted(make):
    return lambda x: x * make(x).view(4, *[1] * (x.ndim - 2))


# What real code does around its layers. Each takes four channels.
HABITS = [
    with_assigned_data,
    without_autocast,
    blurred,
    weighted(lambda x: torch.arange(1, 5).type_as(x) / 3),
    weighted(lambda x: torch.linspace(0.5, 1, 4).type(x.type())),
    weighted(lambda x: torch.tensor([1, -1, 0.5, 1], device=x.device)),
    weighted(lambda x: x.new_tensor([1, 0.5, -1, 1]) + x.new_full((4,), 0.1)),
    lambda x: (x * 1).contiguous().float().relu_(),
    lambda x: functional.dropout(x * 1, training=False).to(x.device).detach().tanh_(),
    lambda x: x.cpu().type_as(torch.ones(1)).type(torch.FloatTensor) + x,
]


def block(draw, ndim, inputs, padded):
    layers = [convolution(draw, ndim, inputs, 4, padded), within_voxels(draw, ndim)]
    if draw.random() < 0.4:

        def residual(x, layer):
            y = layer(x)
            y += centre(x, y)
            return y.relu_()

        layers.append(Apply(residual, convolution(draw, ndim, 4, 4, padded)))
    return nn.Sequential(*layers)


def downsampling(draw, ndim, factor, padded):
    wide = {"kernel_size": [2 * f - 1 for f in factor], "padding": [f - 1 for f in factor]}
    overlapping = {"kernel_size": 3, "stride": factor, "padding": 1}
    options = [
        _kind("MaxPool", ndim)(factor),
        _kind("AvgPool", ndim)(factor),
        _kind("Conv", ndim)(4, 4, factor, factor),
        Apply(lambda x: x[..., *(slice(None, None, f) for f in factor)]),
    ]
    if padded:
        options += [
            _kind("Conv", ndim)(4, 4, stride=factor, **wide),
            _kind("MaxPool", ndim)(**overlapping),
            _kind("AvgPool", ndim)(**overlapping, count_include_pad=False),
            Apply(lambda x: resized(x, [n // f for n, f in zip(x.shape[2:], factor, strict=True)])),
        ]
    return draw.choice(options)


def resized(x, shape):
    return functional.interpolate(x, shape, mode="trilinear" if x.ndim == 5 else "bicubic")


def upsampling(draw, ndim, factor, padded):
    spread, margin = _kind("ConvTranspose", ndim), [f - 1 for f in factor]
    options = [spread(4, 4, factor, factor), nn.Upsample(scale_factor=tuple(factor))]
    if ndim == 2 and factor[0] == factor[1]:
        options += [nn.Sequential(nn.Conv2d(4, 4 * factor[0] ** 2, 1), nn.PixelShuffle(factor[0]))]
    if padded:
        options += [
            spread(4, 4, 3, factor, 1, margin),
            spread(4, 4, 1, factor, 0, margin),
            nn.Upsample(scale_factor=tuple(factor), mode="trilinear" if ndim == 3 else "bilinear"),
            Apply(lambda x: resized(x, [n * f for n, f in zip(x.shape[2:], factor, strict=True)])),
            nn.Sequential(options[0], Apply(lambda x: functional.pad(x, (1, -1, -1, 1), value=2))),
        ]
    return draw.choice(options)


def level(draw, ndim, inputs, depth, padded):
    before = block(draw, ndim, inputs, padded)
    if not depth:
        return before
    factor = [draw.choice([1, 2, 2, 3]) for _ in range(ndim)]
    below = nn.Sequential(
        downsampling(draw, ndim, factor, padded),
        level(draw, ndim, 4, depth - 1, padded),
        upsampling(draw, ndim, factor, padded),
    )
    adds = draw.random() < 0.3

    def skip(x, below):
        up = below(x)
        return centre(x, up) + up if adds else torch.cat([centre(x, up), up], 1)

    return nn.Sequential(before, Apply(skip, below), block(draw, ndim, 4 if adds else 8, padded))


def max_blur_pool(x, blur):
    """N2V2's pooling. Its strided convolution gets an odd size."""
    pooled = (functional.max_pool3d if x.ndim == 5 else functional.max_pool2d)(x, 2, 1)
    return x + functional.interpolate(blur(pooled), scale_factor=2.0)


def padded_blur_pool(x, blur):
    """Tracing takes this for a dropped remainder at every size, so it must be lenient."""
    padded = functional.pad(x[..., 1:], (1, 1))
    return x + blur(padded).repeat_interleave(2, -1)


def completed_by_nearest(x, down, up):
    """pytorch-3dunet's upsampling, which keeps the first axis as it is here."""
    return x + functional.interpolate(up(down(x)), x.shape[2:])


def completed_by_padding(x, down, wide, narrow):
    """MedNeXt's upsampling."""
    coarse, front = down(x), (1, 0) * (x.ndim - 2)
    return functional.pad(wide(coarse), front) + functional.pad(narrow(coarse), front)


def padding_channels(x, layer):
    """HighResNet's shortcut, and the same together with padding in space."""
    space = x.ndim - 2
    shortcut = functional.pad(x[:, :2], (0, 0) * space + (1, 1, 0, 0))
    return shortcut + layer(functional.pad(x, (2, 0) * space + (2, -1), value=0.5))


def convnext(x, spatial, norm, wide, narrow):
    y = narrow(wide(norm(spatial(x).movedim(1, -1))).relu_())
    return x + y.movedim(-1, 1)


def frozen_linear(x, layer):
    y = functional.linear(x.movedim(1, -1), layer.weight.detach(), layer.bias.detach())
    return (y.tanh().mT.contiguous().mT @ layer.weight.detach()).movedim(-1, 1)


def reordering(x):
    stack = torch.stack([x[:, [2, 1, 0, 0]], x.flip(1), x.roll(1, 1), x[:, np.array([3, 1, 1, 0])]])
    return stack.mean(0) * stack.amax(0) + torch.stack([x]).sum(0)


def assigning(x, layer):
    y = x * 1
    first = y[:, :2]
    y[:, 0] = layer(x)[:, 1]
    y[:, 1] += y[:, 2]
    y[:, 2:][:, 1:].sigmoid_()
    z = torch.zeros_like(y)
    z[:, 1::2] = first  # which has changed since
    z[:, 2] = 0.5
    y[:, [3, 0]] = 0.3
    y[y < -0.2] = 0.1
    return y + z


def with_other_axis_order(x, down, up):
    return up(down(x.mT).relu()).mT


def special_layers(name, ndim):
    """Layers of four channels that published nets have, and that random levels can't hold."""
    conv, spread, factor = _kind("Conv", ndim), _kind("ConvTranspose", ndim), [1, 2, 2][-ndim:]
    linears = [nn.LayerNorm(4, eps=0.1), nn.Linear(4, 8), nn.Linear(8, 4, bias=False)]
    layers = {
        max_blur_pool: [conv(4, 4, 3, 2, 1, groups=4)],
        padded_blur_pool: [conv(4, 4, (1, 1, 3)[-ndim:], (1, 1, 2)[-ndim:])],
        completed_by_nearest: [_kind("MaxPool", ndim)(factor), spread(4, 4, 3, factor, 1)],
        completed_by_padding: [conv(4, 4, 1, 2), spread(4, 4, 5, 2, 2, 0, 4), spread(4, 4, 1, 2)],
        padding_channels: [conv(5, 4, 3)],
        convnext: [conv(4, 4, 5, padding=2, groups=4), *linears],
        frozen_linear: [nn.Linear(4, 4)],
        assigning: [conv(4, 2, 3, padding=1)],
        with_other_axis_order: [
            conv(4, 4, 3, (1, 1, 2)[-ndim:], 1),
            spread(4, 4, *[(1, 1, 2)[-ndim:]] * 2),
        ],
    }
    return Apply(function := globals()[name], *layers.get(function, []))


class TwoByTwo(nn.Module):
    """Two inputs of one channel, of which the second joins late, and two outputs."""

    def __init__(self, body, ndim):
        super().__init__()
        self.body, self.head = body, _kind("Conv", ndim)(5, 2, 1)

    def forward(self, raw, hint):
        features = self.body(raw)
        return {"a": self.head(torch.cat([features, centre(hint, features)], 1)), "b": features}


def net(seed, ndim, padded, special=None):
    draw = random.Random(seed)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        body = level(draw, ndim, 1, 0 if special else draw.choice([1, 1, 4 - ndim]), padded)
        if special:
            body.extend([special_layers(special, ndim), block(draw, ndim, 4, padded)])
        for habit in (HABITS * 2)[3 * seed % len(HABITS) :][:3]:  # any four seeds have them all
            body.insert(draw.choice([1, len(body)]), Apply(habit))
        built = TwoByTwo(body, ndim)
        for parameter in built.parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    return built.eval()
