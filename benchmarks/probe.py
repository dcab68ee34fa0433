"""The time and memory of `blockpredict plan` on a very large U-Net: python -m benchmarks.probe"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The shape of net that is usual in connectomics: 264 million parameters.
ARGS = {"fmaps": 12, "factor": 6, "downsampling": [[2, 2, 2], [2, 2, 2], [3, 3, 3]]}


def write_job(folder: Path) -> None:
    import torch
    import zarr

    from benchmarks import nets

    net = nets.UNet(**ARGS)
    print(f"{sum(weight.numel() for weight in net.parameters()) / 1e6:.0f} million parameters")
    torch.save({"model_state_dict": net.state_dict()}, folder / "checkpoint")
    zarr.create_array(folder / "raw.zarr", shape=(2000,) * 3, chunks=(64,) * 3, dtype="uint8")
    model = {"factory": f"{nets.__file__}:UNet", "args": ARGS, "weights": "checkpoint"}
    config = {"model": model, "input": "raw.zarr", "output": "out.zarr/affs"}
    (folder / "config.yaml").write_text(json.dumps(config))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        # Elsewhere, since a child's peak memory starts from that of its parent.
        writer = multiprocessing.Process(target=write_job, args=(Path(name),))
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "blockpredict", "plan", f"{name}/config.yaml", "--json"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout
            plan = json.load(process.stdout)
            _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    print(f"context {plan['context']}, step {plan['step']}, exact {plan['exact']}")
    print(f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU")
    print(f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB at most")


if __name__ == "__main__":
    main()
