"""A survey of architectures that others wrote: which are local, and which are swept.

    python -m benchmarks.architectures [--form FORM] [NAME ...]

Each is built at a tiny width with its default normalisation. A swept result is compared with one
plain pass over the whole volume. The exit code is 1 if one differs, or if a net is refused.
"""

import argparse
import importlib.machinery
import importlib.util
import pkgutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import zarr
from torch import nn

import blockpredict
from benchmarks.environments import WORK_FOLDER
from benchmarks.exports import FORMS
from blockpredict.engine.sweep.model import SweptModel

_PACKAGES = WORK_FOLDER / "architectures"
_REQUIREMENTS = (
    "biapy==3.7.1",
    "careamics==0.3.5",
    "cellpose==3.1.1.2",
    "dacapo-ml==0.3.5",
    "einops==0.8.2",
    "instanseg-torch==0.1.2",
    "pytorch3dunet==1.9.6",
    "torch-em==0.10.9",
)
# Their `__init__` files import whole training stacks, which the nets don't need.
_SKIPPED_INITS = (
    "biapy",
    "biapy.models",
    "careamics",
    "careamics.config",
    "careamics.models",
    "cellpose",
    "dacapo",
    "dacapo.experiments",
    "dacapo.experiments.architectures",
    "instanseg",
    "torch_em",
    "torch_em.model",
)
_TOLERANCE = 1e-4  # of the largest output


@dataclass(frozen=True)
class Architecture:
    """A net for one input channel, and an input that it accepts."""

    factory: str
    args: dict[str, Any]
    shape: tuple[int, ...] = (32, 32, 48)
    select: int | None = None


def _monai(name: str, shape: tuple[int, ...] = (32, 32, 48), **args: Any) -> Architecture:
    common = {"spatial_dims": len(shape), "in_channels": 1, "out_channels": 2}
    return Architecture(f"monai.networks.nets:{name}", common | args, shape)


def _nnunet(name: str, **args: Any) -> Architecture:
    common = {
        "input_channels": 1,
        "n_stages": 3,
        "features_per_stage": [2, 4, 4],
        "conv_op": nn.Conv3d,
        "kernel_sizes": 3,
        "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]],
        "num_classes": 2,
        "n_conv_per_stage_decoder": 1,
        "conv_bias": True,
        "norm_op": nn.InstanceNorm3d,
        "norm_op_kwargs": {"affine": True},
        "nonlin": nn.LeakyReLU,
        "nonlin_kwargs": {"inplace": True},
    }
    return Architecture(f"dynamic_network_architectures.architectures.unet:{name}", common | args)


def _wolny(name: str) -> Architecture:
    args = {"in_channels": 1, "out_channels": 2, "f_maps": 4, "num_groups": 2, "num_levels": 3}
    return Architecture(f"pytorch3dunet.unet3d.model:{name}", args)


def _careamics(**args: Any) -> Architecture:
    common = {"conv_dims": 2, "depth": 2, "num_channels_init": 4}
    return Architecture("careamics.models.unet.unet:UNet", common | args, (64, 96))


def _torch_em(name: str, **args: Any) -> Architecture:
    common = {"in_channels": 1, "out_channels": 2, "initial_features": 2}
    return Architecture(f"torch_em.model.unet:{name}", common | args)


_FUNKE = {
    "in_channels": 1,
    "num_fmaps": 2,
    "fmap_inc_factor": 2,
    "downsample_factors": [(1, 2, 2), (2, 2, 2)],
}
_DACAPO = "dacapo.experiments.architectures.cnnectome_unet:CNNectomeUNetModule"
_HIGHRESNET = [
    {"name": "conv_0", "n_features": 2, "kernel_size": 3},
    {"name": "res_1", "n_features": 2, "kernels": (3, 3), "repeat": 1},
    {"name": "res_2", "n_features": 4, "kernels": (3, 3), "repeat": 1},
    {"name": "conv_1", "n_features": 4, "kernel_size": 1},
    {"name": "conv_2", "kernel_size": 1},
]
ARCHITECTURES = {
    "monai-unet": _monai("UNet", channels=[2, 4, 4], strides=[2, 2], num_res_units=2),
    "monai-basicunet": _monai("BasicUNet", (64, 96), features=[2] * 6),
    "monai-unet++": _monai("BasicUNetPlusPlus", (64, 96), features=[2] * 6),
    "monai-attentionunet": _monai("AttentionUnet", channels=[2, 4, 4], strides=[2, 2]),
    "monai-dynunet": _monai(
        "DynUNet",
        kernel_size=[3, 3, 3],
        strides=[1, 2, 2],
        upsample_kernel_size=[2, 2],
        filters=[2, 4, 4],
    ),
    "monai-segresnet": _monai("SegResNet", init_filters=8, blocks_down=[1, 1], blocks_up=[1]),
    "monai-segresnetds": _monai("SegResNetDS", init_filters=2, blocks_down=[1, 1, 1]),
    "monai-vnet": _monai("VNet", (32, 48)),
    "monai-highresnet": _monai("HighResNet", layer_params=_HIGHRESNET),
    "monai-mednext": _monai(
        "MedNeXt", init_filters=2, blocks_down=[1, 1], blocks_bottleneck=1, blocks_up=[1, 1]
    ),
    "monai-regunet": _monai("RegUNet", num_channel_initial=2, depth=2),
    "monai-flexibleunet": _monai("FlexibleUNet", (64, 96), backbone="efficientnet-b0"),
    "nnunet-plain": _nnunet("PlainConvUNet", n_conv_per_stage=2),
    "nnunet-residual": _nnunet("ResidualEncoderUNet", n_blocks_per_stage=1),
    "3dunet": _wolny("UNet3D"),
    "3dunet-residual": _wolny("ResidualUNet3D"),
    "3dunet-residual-se": _wolny("ResidualUNetSE3D"),
    "careamics-n2v": _careamics(),
    "careamics-n2v2": _careamics(n2v2=True),
    "torch-em-3d": _torch_em("UNet3d", depth=2),
    "torch-em-anisotropic": _torch_em("AnisotropicUNet", scale_factors=[[1, 2, 2], [2, 2, 2]]),
    "cellpose": Architecture(
        "cellpose.resnet_torch:CPnet", {"nbase": [1, 2, 4, 4], "nout": 3, "sz": 3}, (64, 96), 0
    ),
    "instanseg": Architecture(
        "instanseg.utils.models.InstanSeg_UNet:InstanSeg_UNet",
        {"in_channels": 1, "out_channels": [[2, 1]], "layers": [4, 4, 2]},
        (64, 96),
    ),
    "biapy-edsr": Architecture(
        "biapy.models.edsr:EDSR",
        {"num_filters": 4, "num_of_residual_blocks": 2, "num_channels": 1},
        (64, 96),
    ),
    "funlib": Architecture("tems:UNet.funlib_api", _FUNKE | {"dims": 3}, (36, 56, 64)),
    "dacapo": Architecture(_DACAPO, _FUNKE, (36, 56, 64)),
    "dacapo-attention": Architecture(_DACAPO, _FUNKE | {"use_attention": True}, (36, 56, 64)),
}


def build(name: str) -> nn.Module:
    """Build a net with weights large enough that a misplaced voxel shows."""
    _make_importable()
    architecture = ARCHITECTURES[name]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        net: nn.Module = pkgutil.resolve_name(architecture.factory)(**architecture.args)
        for parameter in net.parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    return net.eval()


def _make_importable() -> None:
    if str(_PACKAGES) in sys.path:
        return
    receipt, wanted = _PACKAGES / "installed.txt", "\n".join(_REQUIREMENTS)
    if not receipt.exists() or receipt.read_text() != wanted:
        options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", str(_PACKAGES)]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *_REQUIREMENTS], check=True
        )
        receipt.write_text(wanted)
    sys.path.append(str(_PACKAGES))
    for name in _SKIPPED_INITS:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(_PACKAGES.joinpath(*name.split(".")))]
        sys.modules[name] = importlib.util.module_from_spec(spec)


@dataclass(frozen=True)
class Finding:
    """How a net runs with one setting."""

    text: str
    is_local: bool = False
    is_swept: bool = False
    is_wrong: bool = False


def survey(name: str, form: str, settings: dict[str, Any], folder: Path) -> Finding:
    """Plan a job for a net. If it is swept, run it, and compare the result."""
    architecture, net = ARCHITECTURES[name], build(name)
    shape = architecture.shape
    # Sections for a 2D net, since one small image is never swept.
    raw = np.random.default_rng(0).random((2, *shape)[-3:], np.float32)
    zarr.create_array(folder / "raw.zarr", data=raw)
    if form == "factory":
        torch.save(net.state_dict(), weights := folder / "weights.pt")
        model = {"factory": "benchmarks.architectures:build", "args": {"name": name}}
        model |= {"weights": str(weights), **settings}
    else:
        try:
            FORMS[form](net, torch.rand(1, 1, *shape), folder / "model")
        except RuntimeError as error:
            return Finding(f"torch can't export it ({type(error).__name__})")
        model = {"file": str(folder / "model"), **settings}
    config = {
        "model": model,
        "input": {"path": str(folder / "raw.zarr"), "normalize": "none"},
        "output": {"path": str(folder / "out.zarr"), "dtype": "float32"},
        "workers": {"device": "cpu", "cpus": 1},
    }
    config["output"]["select"] = architecture.select
    try:
        plan = blockpredict.plan(config)
    except blockpredict.RefusedError:
        model["input_shape"] = shape  # which a net needs if it is not local
        plan = blockpredict.plan(config)
    if plan.why_tiles:
        why = plan.why_tiles if plan.exact else plan.why_inexact[0]
        why += "".join(f" {note}" for note in plan.notes if "onnxruntime" in note)
        return Finding(f"{'local' if plan.exact else 'not local'}, on tiles: {why}", plan.exact)
    with mock.patch.object(
        SweptModel, "sweep", autospec=True, side_effect=SweptModel.sweep
    ) as sweep:
        swept = _predicted(config)
    if why := _why_given_up(Path(plan.run_dir)) if sweep.called else "it never began":
        return Finding(f"local, but the sweep was given up: {why}", True)
    if settings:  # the net alone computes something else
        output = config["output"] | {"path": str(folder / "tiles.zarr")}
        expected = _predicted(config | {"model": model | {"sweep": False}, "output": output})
    else:
        expected = _plain_pass(net, raw, architecture)
    margins = [(a - b) // 2 for a, b in zip(swept.shape, expected.shape, strict=True)]
    inside = tuple(slice(m, m + n) for m, n in zip(margins, expected.shape, strict=True))
    error = float(np.abs(swept[inside] - expected).max() / np.abs(expected).max())
    is_wrong = not error <= _TOLERANCE
    verdict = "WRONG" if is_wrong else "equal"
    return Finding(f"local, swept, {verdict} ({error:.0e})", True, True, is_wrong)


def _predicted(config: dict[str, Any]) -> np.ndarray:
    blockpredict.run(config, serial=True)
    return np.asarray(zarr.open_array(config["output"]["path"], mode="r"))


def _why_given_up(run_folder: Path) -> str | None:
    logs = "".join(path.read_text() for path in run_folder.rglob("*.log"))
    return logs.partition("in place of the sweep: ")[2].partition("\n")[0] or None


@torch.no_grad()
def _plain_pass(net: nn.Module, raw: np.ndarray, architecture: Architecture) -> np.ndarray:
    x, is_2d = torch.from_numpy(raw), len(architecture.shape) == 2
    result = net(x[:, None] if is_2d else x[None, None])
    result = result if torch.is_tensor(result) else result[architecture.select or 0]
    values: np.ndarray = (result.movedim(0, 1) if is_2d else result[0]).numpy()
    return values


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--form", choices=["factory", *FORMS], default="factory")
    form, names = parser.parse_args().form, parser.parse_args().names or list(ARCHITECTURES)
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    by_default, at_best = [], []
    for name in names:
        by_default.append(finding := _reported(name, name, form, {}))
        if not finding.is_local and not finding.is_wrong:
            finding = _reported("  statistics: fixed", name, form, {"statistics": "fixed"})
        at_best.append(finding)
    for title, findings in (("By default", by_default), ("With fixed statistics", at_best)):
        local, swept = sum(f.is_local for f in findings), sum(f.is_swept for f in findings)
        print(f"{title}: {local} of {len(findings)} are local, and {swept} are swept.")
    return any(finding.is_wrong for finding in at_best)


def _reported(title: str, name: str, form: str, settings: dict[str, Any]) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        try:
            finding = survey(name, form, settings, Path(folder))
        except blockpredict.BlockpredictError as error:
            finding = Finding(f"refused: {str(error).splitlines()[0]}", is_wrong=not settings)
    print(f"{title:24}{finding.text}", flush=True)
    return finding


if __name__ == "__main__":
    sys.exit(main())
