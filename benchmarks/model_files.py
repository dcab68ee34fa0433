"""One U-Net from its factory, and from files of one shape: python -m benchmarks.model_files

It prints the useful arithmetic that `plan` gives for a large volume, and times whole commands on a
small one. `--no-timing` leaves those out.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import zarr

import blockpredict
from benchmarks import nets
from benchmarks.exports import FORMS
from benchmarks.materials import volume_of
from benchmarks.measuring import largest_difference

ARGS = {"fmaps": 12, "factor": 3, "downsampling": [[2, 2, 2]] * 3}
EXPORTED = (132, 132, 132)  # which gives 40 voxels each way
LARGE, SMALL = (2000, 2000, 2000), (200, 200, 200)


def write_models(folder: Path) -> dict[str, dict[str, Any]]:
    """Save the net in each form. Return the `model` sections, by name."""
    net, example = nets.UNet(**ARGS).eval(), torch.rand(1, 1, *EXPORTED)
    nets.randomize(net, example[..., :100, :100, :100])
    torch.save(net.state_dict(), weights := folder / "weights.pt")
    models = {
        "factory": {"factory": f"{nets.__file__}:UNet", "args": ARGS, "weights": str(weights)}
    }
    for form in ("pt2", "onnx"):
        FORMS[form](net, example, path := folder / f"unet.{form}")
        models[form] = {"file": str(path)}
    return models


def _config(model: dict[str, Any], volume: Path, output: Path) -> dict[str, Any]:
    return {"model": model, "input": str(volume), "output": str(output)} | {
        "workers": {"device": "cpu"}
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        models = write_models(folder := Path(name))
        large = folder / "large.zarr"
        zarr.create_array(large, shape=LARGE, chunks=(64,) * 3, dtype="uint8")
        for form, model in (models | {"pt2, on its tiles": models["pt2"] | {"overlap": 0}}).items():
            plan = blockpredict.plan(_config(model, large, folder / "unused.zarr"))
            how = "on tiles" if plan.why_tiles else "swept"
            print(f"{form:20}{plan.useful_arithmetic:6.1%} useful arithmetic, {how}", flush=True)
        for form, model in () if "--no-timing" in sys.argv else models.items():
            output, config = folder / f"{form}.zarr", folder / f"{form}.yaml"
            config.write_text(json.dumps(_config(model, volume_of(SMALL), output)))
            command = [sys.executable, "-m", "blockpredict", "run", str(config)]
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds = time.perf_counter() - start
            arrays = (zarr.open_array(path, mode="r") for path in (output, folder / "factory.zarr"))
            print(f"{form:20}{seconds:6.1f} s, off by at most {largest_difference(*arrays)} of 255")


if __name__ == "__main__":
    main()
