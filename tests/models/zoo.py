"""Small nets of many kinds. `build` also serves as a `model.factory`."""

import random

import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    """`forward` is a function of the module and its inputs."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def valid(inputs=3, outputs=3, kernel=3, ndim=2, **options):
    layer = getattr(nn, f"Conv{ndim}d")(inputs, outputs, kernel, **options)
    return nn.Sequential(layer, nn.Tanh())


def same(inputs=3, outputs=3, kernel=3, **options):
    return valid(inputs, outputs, kernel, padding="same", **options)


def chain(*layers):
    return nn.Sequential(*layers)


def around(function, **layers):
    """Between two padded convolutions, which add 2 to the context."""
    return chain(same(1), Net(function, **layers), same())


def between(*layers):
    return chain(same(1), *layers, same())


def middle(x, shape):
    for dim, size in enumerate(shape, start=2):
        x = x.narrow(dim, (x.shape[dim] - size) // 2, size)
    return x


def level(below, conv=same, inputs=3, down=None, up=None):
    def forward(m, x):
        skip = m.before(x)
        x = m.up(m.below(m.down(skip)))
        return m.after(torch.cat([middle(skip, x.shape[2:]), x], 1))

    down, up = down or nn.MaxPool2d(2), up or nn.ConvTranspose2d(3, 3, 2, 2)
    return Net(forward, before=conv(inputs), down=down, below=below, up=up, after=conv(6))


def padded_unet(conv=same, **options):
    return level(conv(), conv, 1, **options)


def classic():
    """Ronneberger's, with few maps."""

    def twice(inputs=3):
        return chain(valid(inputs), valid())

    net = twice()
    for inputs in (3, 3, 3, 1):
        net = level(net, twice, inputs)
    return net


def cropping_to_its_step():
    """As funlib's U-Net does, so that its output is a multiple of its step."""

    def forward(m, x):
        skip = m.before(x)
        x = m.up(m.below(functional.max_pool2d(skip, 3)))
        shape = [n - (n - 2) % 3 for n in x.shape[2:]]
        return m.after(torch.cat([middle(skip, shape), middle(x, shape)], 1))

    up = nn.Upsample(scale_factor=3)
    return Net(forward, before=valid(1), below=valid(kernel=2), up=up, after=valid(6))


def padding_itself(multiple):
    def forward(m, x):
        rows, columns = (-n % multiple for n in x.shape[2:])
        widths = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
        return middle(m.net(functional.pad(x, widths, mode="replicate")), x.shape[2:])

    return Net(forward, net=padded_unet())


def insisting(is_accepted):
    def forward(m, x):
        assert all(map(is_accepted, x.shape[2:])), "wrong size"
        return m.net(x)

    return Net(forward, net=chain(valid(1), valid()))


def attention_gate(m, x):
    coarse = m.gate(functional.avg_pool2d(x, 2))
    return x * functional.interpolate(coarse.sigmoid(), size=x.shape[2:], mode="bilinear")


def convnext(m, x):
    y = m.norm(m.spatial(x).permute(0, 2, 3, 1))
    return x + m.narrow(functional.gelu(m.wide(y))).permute(0, 3, 1, 2)


def in_place(m, x):
    y = m.conv(x.mul_(2))
    y += x
    return y.relu_()


def assigning(m, x):
    x = x.clone()
    x[:, :1] = m.conv(x)
    return x


def changing_what_it_has_viewed(m, x):
    x = x.clone()
    view = x[:, :3]
    x += m.conv(x)
    return view


def checking_values(m, x):
    assert x.isfinite().all().item()
    return m.conv(x)


def checking_its_range(m, x):
    assert 0 <= x.min() <= x.max() <= 1
    return m.conv(x)


def unpooling(m, x):
    pooled, places = functional.max_pool2d(x, 2, return_indices=True)
    return functional.max_unpool2d(m.conv(pooled), places, 2)


def square_only(m, x):
    assert x.shape[2] == x.shape[3]
    return m.net(x)


def through_numpy(m, x):
    return torch.from_numpy(x.numpy() ** 2)


def by_sections(m, x):
    batch, _, depth, _, _ = x.shape
    y = m.net(x.transpose(1, 2).flatten(0, 1))
    return y.unflatten(0, (batch, depth)).transpose(1, 2)


def supervised(m, x):
    fine = m.fine(x)
    coarse = functional.avg_pool2d(fine, 2)
    return fine, coarse, m.classify(coarse.mean((2, 3)))


def shuffled_in_3d(m, x):
    x = m.conv(x)
    batch, _, z, y, w = x.shape
    parts = x.reshape(batch, 1, 2, 2, 2, z, y, w)
    return parts.permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(batch, 1, 2 * z, 2 * y, 2 * w)


def windows(m, x):
    batch, channels, rows, columns = x.shape
    parts = x.reshape(batch, channels, rows // 2, 2, columns // 2, 2)
    return (parts - parts.mean((3, 5), keepdim=True)).reshape(x.shape)


def attention(m, x):
    tokens = x.flatten(2).transpose(1, 2)
    return x + m.attend(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)


def coordinates(m, x):
    return x + torch.linspace(-1, 1, x.shape[-1], device=x.device)


def resized_to_its_input(m, x):
    return functional.interpolate(m.conv(x), size=x.shape[2:], mode="bilinear")


def skipping_blanks(m, x):
    return m.net(x) if x.any() else x.new_zeros(len(x), 3, *x.shape[2:])


def hidden_from_the_probe(function):
    """The probe's passes have no values, and see only the convolutions."""
    return around(lambda m, x: x if x.is_meta else function(x))


def striped(x):
    return x + torch.arange(x.shape[-1]) % 2


NETS = {
    "valid": lambda: chain(valid(1), valid()),
    "valid U-Net": lambda: level(valid(), valid, 1),
    "padded U-Net": padded_unet,
    "classic": classic,
    "crops to its step": cropping_to_its_step,
    "anisotropic": lambda: chain(valid(1, 3, (1, 3, 5), 3), valid(3, 3, (3, 1, 1), 3)),
    "dilated": lambda: chain(valid(1, dilation=3), same(dilation=2)),
    "odd difference": lambda: chain(valid(1, kernel=4), valid()),
    "even kernel": lambda: between(same(kernel=4)),
    "reflect": lambda: padded_unet(lambda n=3: same(n, padding_mode="reflect")),
    "one-sided reflect": lambda: between(nn.ReflectionPad2d((5, 0, 5, 0)), valid(kernel=6)),
    "strided": lambda: padded_unet(
        down=valid(stride=2, padding=1), up=nn.ConvTranspose2d(3, 3, 3, 2, 1, 1)
    ),
    "bilinear": lambda: padded_unet(up=nn.Upsample(scale_factor=2, mode="bilinear")),
    "ceil mode": lambda: padded_unet(down=nn.MaxPool2d(2, ceil_mode=True)),
    "batch norm": lambda: between(nn.BatchNorm2d(3), nn.PReLU(3), nn.Dropout()),
    "residual": lambda: around(lambda m, x: x + m.conv(x), conv=chain(same(), same())),
    "attention gate": lambda: around(attention_gate, gate=same(3, 1)),
    "ConvNeXt": lambda: around(
        convnext,
        spatial=same(kernel=7, groups=3),
        norm=nn.LayerNorm(3, eps=0.1),
        wide=nn.Linear(3, 6),
        narrow=nn.Linear(6, 3),
    ),
    "repeats its channel": lambda: chain(Net(lambda m, x: x.repeat(1, 3, 1, 1)), same()),
    "in place": lambda: around(in_place, conv=nn.Conv2d(3, 3, 3, padding=1)),
    "view": lambda: around(lambda m, x: x.view(-1, 1, *x.shape[2:]).view(x.shape)),
    "pads itself": lambda: padding_itself(2),
    "pads itself beyond its step": lambda: padding_itself(16),
    "some sizes": lambda: insisting(lambda n: n % 5 == 2),
    "one size": lambda: insisting(lambda n: n == 20),
    "frozen crop": lambda: chain(same(1), Net(lambda m, x: x[:, :, 4:16, 4:16])),
    "no channel axis": lambda: chain(valid(1), Net(lambda m, x: x.sum(1))),
    "squeezes all": lambda: chain(valid(1, 1), Net(lambda m, x: x.squeeze())),
    "tuple": lambda: Net(supervised, fine=same(1), classify=nn.Linear(3, 2)),
    "dict": lambda: Net(lambda m, x: {"raw": x, "affs": m.conv(x)}, conv=valid(1)),
    "two inputs": lambda: Net(lambda m, a, b: m.conv(torch.cat([a, 2 * b], 1)), conv=valid(2)),
    "upsampling": lambda: chain(
        valid(1, ndim=3), nn.ConvTranspose3d(3, 3, 2, 2), valid(ndim=3), valid(ndim=3)
    ),
    "upsampling, half a voxel": lambda: chain(valid(1), nn.Upsample(scale_factor=2), valid()),
    "pixel shuffle": lambda: chain(same(1, 9), nn.PixelShuffle(3)),
    "downsampling": lambda: chain(valid(1, ndim=3), nn.AvgPool3d((1, 2, 2)), valid(ndim=3)),
    "downsampling, padded": lambda: chain(valid(1, stride=2, padding=1), same()),
    "bicubic": lambda: padded_unet(up=nn.Upsample(scale_factor=2, mode="bicubic")),
    "unshuffle": lambda: between(nn.PixelUnshuffle(2), same(12, 12), nn.PixelShuffle(2)),
    "3D shuffle": lambda: Net(shuffled_in_3d, conv=valid(1, 8, ndim=3)),
    "repeats": lambda: around(lambda m, x: x.repeat_interleave(2, 2).repeat_interleave(2, 3)),
    "folds z": lambda: Net(by_sections, net=valid(1)),
    "assigns": lambda: around(assigning, conv=same(3, 1)),
    "stale view": lambda: around(changing_what_it_has_viewed, conv=same(kernel=5)),
    # These have an operator with no rule.
    "2.5D": lambda: Net(lambda m, x: m.conv(x.flatten(1, 2)).unsqueeze(2), conv=valid(5)),
    "windows": lambda: around(windows),
    "item": lambda: around(checking_values, conv=same()),
    "item, dilated": lambda: around(checking_values, conv=same(dilation=45)),
    "checks its range": lambda: Net(checking_its_range, conv=same(1)),
    "unpools": lambda: around(unpooling, conv=same()),
    "numpy": lambda: around(through_numpy),
    "flips": lambda: Net(lambda m, x: m.net(x) + m.net(x.flip(3)).flip(3), net=padded_unet()),
    # These are not local.
    "InstanceNorm": lambda: between(nn.InstanceNorm2d(3, affine=True)),
    "InstanceNorm in 3D": lambda: chain(same(1, ndim=3), nn.InstanceNorm3d(3), same(ndim=3)),
    "GroupNorm": lambda: between(nn.GroupNorm(1, 3)),
    "batch statistics": lambda: between(nn.BatchNorm2d(3, track_running_stats=False)),
    "squeeze and excite": lambda: around(
        lambda m, x: x * m.excite(m.pool(x)), pool=nn.AdaptiveAvgPool2d(1), excite=same(kernel=1)
    ),
    "pools by its size": lambda: around(lambda m, x: x * functional.avg_pool2d(x, x.shape[2:])),
    "flat mean": lambda: around(lambda m, x: x - x.flatten(2).mean(2)[..., None, None]),
    "attention": lambda: around(attention, attend=nn.MultiheadAttention(3, 1, batch_first=True)),
    "align corners": lambda: padded_unet(up=nn.UpsamplingBilinear2d(scale_factor=2)),
    "circular": lambda: between(same(padding_mode="circular")),
    "roll": lambda: around(lambda m, x: x.roll(3, 2)),
    "cumsum": lambda: around(lambda m, x: x.cumsum(3) / 9),
    "Fourier": lambda: around(lambda m, x: torch.fft.ifft2(torch.fft.fft2(x).abs()).real),
    "coordinates": lambda: around(coordinates),
    "divides by its size": lambda: around(lambda m, x: 9 * x / x.shape[-1]),
    "divides by an item": lambda: around(lambda m, x: x / x.max().item()),
    "resizes": lambda: Net(resized_to_its_input, conv=valid(1)),
    "resizes to one size": lambda: between(nn.Upsample((24, 24))),
    "square only": lambda: Net(square_only, net=padded_unet()),
    "skips blanks": lambda: Net(skipping_blanks, net=same(1)),
    "dropout": lambda: around(lambda m, x: functional.dropout2d(x, training=True)),
    # These deceive the probe.
    "hidden mean": lambda: hidden_from_the_probe(lambda x: x - x.mean()),
    "hidden reach": lambda: hidden_from_the_probe(lambda x: functional.max_pool2d(x, 5, 1, 2)),
    "hidden step": lambda: hidden_from_the_probe(striped),
    "hidden chance": lambda: hidden_from_the_probe(lambda x: x * random.uniform(0.1, 9)),
    # These can't be used.
    "classifier": lambda: chain(same(1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)),
    "channels last": lambda: chain(same(1), Net(lambda m, x: x.movedim(1, -1))),
    "no size": lambda: insisting(lambda n: False),
    "overhangs": lambda: nn.ConvTranspose2d(1, 1, 3),
    "three channels": same,
}


def build(name, seed=0):
    """With weights large enough that a misplaced voxel shows."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        net = NETS[name]()
        for weight in net.parameters():
            if weight.ndim > 1:
                nn.init.kaiming_normal_(weight, nonlinearity="linear")
        for buffer in net.buffers():
            if buffer.is_floating_point():
                buffer.uniform_(0.5, 1.5)
    return net.eval()
