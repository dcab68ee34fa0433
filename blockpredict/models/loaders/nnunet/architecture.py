"""Building the net that a results folder's plans describe, as its trainer did."""

import re
from typing import Any

import torch

from blockpredict.errors import ModelError, import_extra
from blockpredict.models.loaders.nnunet.folder import KEY, ResultsFolder, unsupported

# nnunetv2's own trainers that take the net from the plans, and its names for their variants.
_PLAIN_TRAINERS = re.compile(
    r"nnUNet_Trainer_BS8|nnUNetTrainer("
    r"_\d+(epochs?|ep)|Benchmark|_noDataLoading|_?NoMirroring|_onlyMirror01|NoDeepSupervision"
    r"|_?DA5(ord0|Segord0)?|NoDA|_DASegOrd0|_noDummy2DDA|_probabilisticOversampling(_\d+)?"
    r"|_warmup|CosAnneal|(Vanilla)?Ada[mn](\den\d)?"
    r"|(Dice|CE|DiceCE|Topk10|DiceTopK10)Loss(_noSmooth|LS01)?)*"
)
_BATCH_NORM_TRAINER = "nnUNetTrainerBN"
_LIBRARY = "dynamic_network_architectures."
_NETS = ("PlainConvUNet", "ResidualEncoderUNet", "ResidualUNet")


def build_net(folder: ResultsFolder, trainer: str) -> torch.nn.Module:
    """Build the net, without deep supervision. Only torch's layers are looked up by name."""
    ndim = len(folder.axes)
    described = folder.configuration.get("architecture") or _from_old_plans(folder.configuration)
    name, options = described["network_class_name"], dict(described["arch_kwargs"])
    if trainer == _BATCH_NORM_TRAINER:
        options["norm_op"] = f"torch.nn.BatchNorm{ndim}d"
        options["norm_op_kwargs"] = {"eps": 1e-5, "affine": True}
    elif not _PLAIN_TRAINERS.fullmatch(trainer):
        raise ModelError(
            f"{KEY}: {folder.path} is from the trainer {trainer}, which may build another net than "
            "its plans describe.\nIf it does not, set model.trainer to nnUNetTrainer. Otherwise "
            "export the net with torch.export, and give that file."
        )
    if not name.startswith(_LIBRARY) or name.rpartition(".")[2] not in _NETS:
        raise unsupported(folder.path, f"has the net {name}")
    for key in described["_kw_requires_import"]:
        options[key] = options[key] and _layer_class(folder, options[key])
    unet = import_extra("dynamic_network_architectures.architectures.unet", "nnunet")
    options |= {"input_channels": folder.channels, "num_classes": folder.classes}
    net: torch.nn.Module = getattr(unet, name.rpartition(".")[2])(
        **options | {"deep_supervision": False}
    )
    return net


def _layer_class(folder: ResultsFolder, name: str) -> type:
    found = getattr(torch.nn, name.rpartition(".")[2], None)
    if not (name.startswith("torch.nn.") and isinstance(found, type)):
        raise unsupported(folder.path, f"has the layer {name}")
    return found


def _from_old_plans(planned: dict[str, Any]) -> dict[str, Any]:
    """Describe the net of plans from before nnU-Net 2.3, which left the layers unsaid."""
    name, depths = planned["UNet_class_name"], planned["n_conv_per_stage_encoder"]
    ndim, first = len(planned["patch_size"]), planned["UNet_base_num_features"]
    widths = [min(first << stage, planned["unet_max_num_features"]) for stage in range(len(depths))]
    layers = {"conv_op": f"Conv{ndim}d", "norm_op": f"InstanceNorm{ndim}d", "nonlin": "LeakyReLU"}
    return {
        "network_class_name": _LIBRARY + name if name in _NETS else name,
        "_kw_requires_import": list(layers),
        "arch_kwargs": {
            **{key: f"torch.nn.{layer}" for key, layer in layers.items()},
            "n_stages": len(depths),
            "features_per_stage": widths,
            "kernel_sizes": planned["conv_kernel_sizes"],
            "strides": planned["pool_op_kernel_sizes"],
            "n_conv_per_stage" if name == "PlainConvUNet" else "n_blocks_per_stage": depths,
            "n_conv_per_stage_decoder": planned["n_conv_per_stage_decoder"],
            "conv_bias": True,
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "nonlin_kwargs": {"inplace": True},
        },
    }
