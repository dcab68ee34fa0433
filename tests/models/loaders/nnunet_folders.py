"""Small results folders of nnU-Net v2, and its predictor's steps on a whole volume, with scipy."""

import itertools
import json
import math
import pydoc

import numpy as np
import torch
from dynamic_network_architectures.architectures import unet
from scipy import ndimage
from skimage.transform import resize

CT = {"mean": 110.0, "std": 35.0, "percentile_00_5": 60.0, "percentile_99_5": 190.0}
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "seed": 3, "ignore": 4},
    "regions_class_order": [1, 3, 2],
}


class Folder:
    """Writes a folder with random weights. Per-axis values are in the net's order of axes."""

    def __init__(
        self,
        path,
        patch=(8, 12, 16),
        spacing=(2.0, 1.0, 1.0),
        order=(0, 1, 2),
        schemes=("ZScoreNormalization",),
        masked=False,
        mirrors=None,
        folds=(0,),
        trainer="nnUNetTrainer",
        net="PlainConvUNet",
        reader="SimpleITKIO",
        **dataset,
    ):
        self.path, self.patch, self.spacing, self.order = path, patch, spacing, order
        self.schemes, self.masked, self.mirrors = schemes, masked, mirrors or ()
        self.regions, ndim = dataset.get("regions_class_order"), len(patch)
        depths = "n_conv_per_stage" if net == "PlainConvUNet" else "n_blocks_per_stage"
        options = {
            "n_stages": 2,
            "features_per_stage": [4, 6],
            "kernel_sizes": [[1, 3, 3][-ndim:], [3] * ndim],
            "strides": [[1] * ndim, [1, 2, 2][-ndim:]],
            depths: [1, 1],
            "n_conv_per_stage_decoder": [1],
            "conv_bias": True,
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "nonlin_kwargs": {"inplace": True},
        }
        layers = {
            "conv_op": f"torch.nn.modules.conv.Conv{ndim}d",
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{ndim}d",
            "nonlin": "torch.nn.LeakyReLU",
        }
        self.configuration = {
            "preprocessor_name": "DefaultPreprocessor",
            "patch_size": patch,
            "spacing": spacing,
            "normalization_schemes": schemes,
            "use_mask_for_norm": [masked] * len(schemes),
            "architecture": {
                "network_class_name": f"{unet.__name__}.{net}",
                "arch_kwargs": options | layers | {"dropout_op": None},
                "_kw_requires_import": [*layers, "dropout_op"],
            },
        }
        for name, spline in (("data", 3), ("probabilities", 1)):
            settings = {"is_seg": False, "order": spline, "order_z": 0, "force_separate_z": None}
            self.configuration[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
            self.configuration[f"resampling_fn_{name}_kwargs"] = settings
        channels = {str(index): "any" for index in range(len(schemes))}
        self.plans = {
            "original_median_spacing_after_transp": [999, *spacing][-3:],
            "image_reader_writer": reader,
            "transpose_forward": order,
            "transpose_backward": np.argsort(order).tolist(),
            "configurations": {"parent": self.configuration, "own": {"inherits_from": "parent"}},
            "foreground_intensity_properties_per_channel": dict.fromkeys(channels, CT),
        }
        self.dataset = {"channel_names": channels, "labels": {"background": 0, "a": 1, "b": 2}}
        self.dataset |= dataset
        self.save()
        layers = {key: pydoc.locate(name) for key, name in layers.items()}
        if trainer == "nnUNetTrainerBN":
            layers["norm_op"] = getattr(torch.nn, f"BatchNorm{ndim}d")
        self.nets = {}
        for seed, fold in enumerate(folds):
            torch.manual_seed(seed)
            built = getattr(unet, net)(len(schemes), num_classes=3, **options, **layers)
            for layer in built.decoder.seg_layers:  # so that no class wins everywhere
                layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
                layer.bias.data /= 20
            self.nets[fold] = built.eval()
            checkpoint = {
                "network_weights": built.state_dict(),
                "_best_ema": np.float32(0.9),
                "init_args": {"configuration": "own", "device": torch.device("cpu")},
                "trainer_name": trainer,
                "inference_allowed_mirroring_axes": mirrors,
            }
            (path / f"fold_{fold}").mkdir()
            torch.save(checkpoint, path / f"fold_{fold}" / "checkpoint_final.pth")

    def save(self):
        self.path.mkdir(exist_ok=True)
        (self.path / "plans.json").write_text(json.dumps(self.plans))
        (self.path / "dataset.json").write_text(json.dumps(self.dataset))

    def logits(self, raw, spacing, folds=None):
        """For c, z, y, x values. Outside the box of non-zero voxels, the background is certain."""
        (box,) = ndimage.find_objects(raw.any(0).astype(int)) or [(slice(None),) * 3]
        logits = np.full((3, *raw.shape[1:]), -128.0)
        logits[0] *= 1 if self.regions else -1
        logits[:, *box] = self._logits_in_box(raw[:, *box], spacing, folds)
        return logits

    def _logits_in_box(self, raw, spacing, folds):
        axes = [0, *(axis + 1 for axis in self.order)]
        image, old = self._normalised(raw).transpose(axes), [spacing[i] for i in self.order]
        new = [old[0], *self.spacing][-3:]
        shape = [round(a / b * n) for a, b, n in zip(old, new, image.shape[1:], strict=True)]
        resized = _resized(image, shape, old, new, 3)
        each = [self._windows(self.nets[fold], resized) for fold in folds or self.nets]
        logits = _resized(np.mean(each, 0), image.shape[1:], new, old, 1)
        return logits.transpose(np.argsort(axes))

    def labels(self, logits):
        if not self.regions:
            return logits.argmax(0)
        labels = np.zeros(logits.shape[1:], int)
        for label, own in zip(self.regions, logits, strict=True):
            labels[own > 0] = label
        return labels

    def _normalised(self, raw):
        inside = ndimage.binary_fill_holes(raw.any(0)) | (not self.masked)
        results = []
        for scheme, x in zip(self.schemes, raw.astype(float), strict=True):
            if scheme == "ZScoreNormalization":
                x = (x - x[inside].mean()) / max(x[inside].std(), 1e-8) * inside
            elif scheme == "CTNormalization":
                x = (x.clip(CT["percentile_00_5"], CT["percentile_99_5"]) - CT["mean"]) / CT["std"]
            elif scheme == "RescaleTo01Normalization":
                x = (x - x.min()) / np.ptp(x)
            elif scheme == "RGBTo01Normalization":
                x = x / 255
            results.append(x)
        return np.stack(results)

    @torch.no_grad()
    def _windows(self, net, image):
        patch, ndim = [1, *self.patch][-3:], len(self.patch)
        lack = np.maximum(0, np.subtract(patch, image.shape[1:]))
        padded = np.pad(image, [(0, 0), *zip(lack // 2, lack - lack // 2, strict=True)])
        peak = np.zeros(self.patch)
        peak[tuple(n // 2 for n in self.patch)] = 1
        bell = ndimage.gaussian_filter(peak, np.divide(self.patch, 8), mode="constant")
        bell = (bell * 10 / bell.max()).astype(np.float16).astype(float)
        bell = np.maximum(bell, bell[bell > 0].min())
        starts = [
            np.linspace(0, n - p, math.ceil((n - p) / (p / 2)) + 1 if p > 1 else n).round()
            for n, p in zip(padded.shape[1:], patch, strict=True)
        ]
        sums, weights = np.zeros((3, *padded.shape[1:])), np.zeros(padded.shape[1:])
        axes, counts = [axis + 2 for axis in self.mirrors], range(len(self.mirrors) + 1)
        mirrors = [each for n in counts for each in itertools.combinations(axes, n)]
        for corner in itertools.product(*starts):
            box = [slice(int(c), int(c) + p) for c, p in zip(corner, patch, strict=True)]
            x = torch.tensor(padded[:, *box], dtype=torch.float32)
            x = x[None] if ndim == 3 else x[None, :, 0]
            mean = torch.cat([net(x.flip(m)).flip(m) for m in mirrors]).mean(0).numpy()
            sums[:, *box] += (mean * bell).reshape(3, *patch)
            weights[*box] += bell
        inside = [slice(n // 2, n // 2 + m) for n, m in zip(lack, image.shape[1:], strict=True)]
        return (sums / weights)[:, *inside]


def _resized(values, shape, old, new, order):
    """Zoom each channel. Thick sections are zoomed one by one, and then the nearest is taken."""
    thick = None
    for spacing in map(np.array, (old, new)):
        if spacing.max() > 3 * spacing.min():
            thick = spacing.argmax() if (spacing == spacing.max()).sum() == 1 else None
            break
    if thick is None:
        return np.stack([resize(c, shape, order, "edge", anti_aliasing=False) for c in values])
    sections, flat = np.moveaxis(values, 1 + thick, 1), np.delete(shape, thick)
    zoomed = np.array(
        [[resize(s, flat, order, "edge", anti_aliasing=False) for s in c] for c in sections]
    )
    count = sections.shape[1]
    places = count / shape[thick] * (np.arange(shape[thick]) + 0.5) - 0.5
    nearest = ndimage.map_coordinates(np.arange(count), [places], order=0, mode="nearest")
    return np.moveaxis(zoomed[:, nearest], 1, 1 + thick)
