"""Times one window of an nnU-Net on a CPU: plain torch against blockpredict's kernels.

python -m benchmarks.window
"""

import argparse
import contextlib
import copy
import time
from collections.abc import Callable, Sequence

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import Tensor, nn

from blockpredict.engine.calibration import Calibration
from blockpredict.engine.kernels.int8_layers import Int8Layers, measure_ranges
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.engine.kernels.tuned_layers import TunedLayers
from blockpredict.machine.process import set_up_for_tiles

_FEATURES = (32, 64, 128, 256)


def nnunet() -> nn.Module:
    stages = len(_FEATURES)
    net: nn.Module = PlainConvUNet(
        *(1, stages, _FEATURES, nn.Conv3d, 3, [1] + [2] * (stages - 1), 2, 3, 2),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )
    return net.eval()


def contestants(net: nn.Module, x: Tensor) -> dict[str, Callable[[], Tensor]]:
    def within(
        dtype: torch.dtype,
        layout: torch.memory_format,
        modes: Sequence[contextlib.AbstractContextManager[object]] = (),
    ) -> Callable[[], Tensor]:
        own = copy.deepcopy(net).to(dtype, memory_format=layout)  # type: ignore[call-overload]

        def run() -> Tensor:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                result: Tensor = own(x.to(dtype, memory_format=layout))
            return result.float()

        return run

    first, last, cpu = torch.contiguous_format, torch.channels_last_3d, fast_convolutions(x.device)
    int8 = Int8Layers(Calibration("", (measure_ranges(net, [[torch.randn_like(x)]]),)))
    return {
        "torch": within(torch.float32, first),
        "torch, channels-last": within(torch.float32, last),
        "torch, bfloat16": within(torch.bfloat16, first),
        "blockpredict": within(torch.float32, last, [TunedLayers("tf32")]),
        "blockpredict, bfloat16": within(torch.bfloat16, last, [TunedLayers("bfloat16")]),
        "blockpredict, int8": within(torch.float32, last, [cpu, int8.applied(True)]),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    set_up_for_tiles()  # for all contestants
    torch.manual_seed(0)
    runs = contestants(nnunet(), torch.randn(1, 1, *[options.side] * 3))
    results = {name: run() for name, run in runs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for _ in range(options.repeats):
        for name, run in runs.items():
            start = clock()
            run()
            seconds[name].append(clock() - start)
    for name, times in seconds.items():
        speed = min(seconds["torch"]) / min(times)
        error = (results[name] - results["torch"]).abs().max() / results["torch"].abs().max()
        print(f"{name:24} {min(times):6.3f} s {speed:5.2f} times   largest error {error:.1e}")


if __name__ == "__main__":
    main()
