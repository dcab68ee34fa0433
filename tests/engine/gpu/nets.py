"""Models that stand for faults of a GPU, which show only on `cuda`, or that assume a device."""

import torch
from torch import nn
from torch.nn.functional import conv3d

KERNEL = torch.rand(2, 1, 3, 3, 3, generator=torch.Generator().manual_seed(0)) / 14


class Blur(nn.Module):
    """One convolution with a fixed kernel."""

    def __init__(self):
        super().__init__()
        self.register_buffer("kernel", KERNEL.clone())

    def forward(self, x):
        return conv3d(x, self.kernel)


class WrongWhenLarge(Blur):
    """Gives 0 in `part`, as (start, stop) for each axis, of an input above `limit` values."""

    def __init__(self, limit, part):
        super().__init__()
        self.limit, self.part = limit, tuple(slice(*ends) for ends in part)

    def forward(self, x):
        y = super().forward(x)
        if x.is_cuda and x.numel() > self.limit:
            y[self.part] = 0
        return y


class Cramped(Blur):
    """Raises `text` on a GPU, for an input above `limit` values."""

    def __init__(self, limit: int, text: str):
        super().__init__()
        self.limit, self.text = limit, text

    def forward(self, x):
        if x.is_cuda and x.numel() > self.limit:
            raise RuntimeError(self.text)
        return conv3d(x, self.kernel)


class RoundsByShape(Blur):
    """About 0 on a background of 0.8, else in the hundreds. Large tiles round as TF32 would."""

    def forward(self, x):
        y = 1000 * super().forward(x - 0.8)
        return y + 0.3 if x.is_cuda and x.numel() > 10_000 else y


class PlainAttributes(nn.Module):
    """Keeps its tensors in attributes that `to` does not move."""

    def __init__(self):
        super().__init__()
        self.kernel, self.biases = KERNEL.clone(), {"last": [torch.zeros(2, 1, 1, 1)]}

    def forward(self, x):
        return conv3d(x, self.kernel) + self.biases["last"][0]


class OwnDevice(Blur):
    """Moves its input to a device that it has chosen itself."""

    def __init__(self, as_text):
        super().__init__()
        self.device = "cuda" if as_text else torch.device("cuda")

    def forward(self, x):
        return super().forward(x.to(self.device))


def asking_for_tf32(flags):
    owners = {"all": torch.backends, "conv": torch.backends.cudnn.conv}
    owners[flags].fp32_precision = "tf32"
    return Blur()


class Unsteady(nn.Module):
    """A 2D net whose last bit varies on a GPU. With `leak`, it sees the rest of its batch."""

    def __init__(self, leak):
        super().__init__()
        self.leak, self.kernel = leak, nn.Parameter(KERNEL[:, :, 0].clone())

    def forward(self, x):
        y = nn.functional.conv2d(x, self.kernel)
        if not x.is_cuda:
            return y
        y = y + self.leak * y.flip(0)
        return y * (1 + 2.0**-23 * torch.randint(0, 2, y.shape).to(y.device))
