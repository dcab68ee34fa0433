"""A `model.factory` that gives `nets.unet()`, with faults that files in a folder switch on."""

import os
import signal
import time
from pathlib import Path

import torch
from nets import unet


class Faulty(torch.nn.Module):
    """The test U-Net, which reads its switches before each pass."""

    def __init__(self, switches):
        super().__init__()
        self.net, self.switches = unet(), switches

    def setting(self, name):
        try:
            return Path(self.switches, name).read_text()
        except FileNotFoundError:
            return ""

    def forward(self, x):
        if x.is_meta:
            return self.net(x)
        real = bool(x.min() < 0.2)  # the noise of a worker's own trials is above that
        if real:
            Path(self.switches, f"busy-{os.getpid()}").touch()
            time.sleep(float(self.setting("delay") or 0))
        if x.numel() > int(self.setting("memory") or 2**62):
            raise torch.OutOfMemoryError("CUDA out of memory")
        if self.setting("sick") == str(os.getpid()):
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        if self.setting("drift"):
            return self.net(x) + x.mean()
        return self.poisoned(x) if x.max() == 1 else self.net(x)

    def poisoned(self, x):
        while self.setting("poison") == "wait":
            Path(self.switches, f"waiting-{os.getpid()}").touch()
            time.sleep(0.02)
        effect = self.setting("poison")
        if effect == "raise":
            raise ValueError("a poisoned voxel")
        if effect == "break":
            Path(self.switches, "sick").write_text(str(os.getpid()))
            raise RuntimeError("CUDA error: device-side assert triggered")
        if effect == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return self.net(x) * (float(effect) if effect in ("nan", "inf") else 1)
