"""Reading a results folder: its plans, its labels, and what its checkpoints say of training."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError, describe
from blockpredict.geometry.trained_input import RGB_RULE, ChannelRule, Interpolation, TrainedInput
from blockpredict.models.loaders.model_file import first_few
from blockpredict.models.loaders.pytorch.checkpoint import read_checkpoint

KEY = "model.file"
_CHECKPOINT = "checkpoint_final.pth"
_DESCRIPTIONS = ("plans.json", "dataset.json")
_LEAST_STD = 1e-8


@dataclass(frozen=True)
class ResultsFolder:
    """One configuration of one trainer. Its per-axis values are in the net's order of axes."""

    path: Path
    checkpoints: tuple[Path, ...]
    trainer: str
    mirror_axes: tuple[int, ...]
    plans: dict[str, Any]
    configuration: dict[str, Any]
    dataset: dict[str, Any]

    @property
    def files(self) -> frozenset[Path]:
        """What is read. A fold that finishes later shows in the listing of one of the folders."""
        described = (self.path / name for name in _DESCRIPTIONS)
        return frozenset({self.path, *self.path.glob("fold_*"), *described, *self.checkpoints})

    @property
    def axes(self) -> list[int]:
        """For each of the net's axes, which of z, y, x it is."""
        return list(self.plans["transpose_forward"][-len(self.configuration["patch_size"]) :])

    @property
    def channels(self) -> int:
        return len(self.dataset.get("modality") or self.dataset["channel_names"])

    @property
    def region_labels(self) -> tuple[int, ...]:
        """The label that each channel paints, if the net predicts overlapping regions."""
        has_regions = any(len(values) > 1 for values in self._labels)
        return tuple(map(int, self.dataset["regions_class_order"])) if has_regions else ()

    @property
    def classes(self) -> int:
        """The number of channels that the net returns."""
        return len(self.region_labels or {value for values in self._labels for value in values})

    @property
    def _labels(self) -> list[list[int]]:
        labels = (value for name, value in self.dataset["labels"].items() if name != "ignore")
        return [list(map(int, v if isinstance(v, list) else [v])) for v in labels]

    def trained_input(self) -> TrainedInput:
        with understood(self.path):
            spacing = dict(zip(self.axes, self.configuration["spacing"], strict=True))
            median = self.plans["original_median_spacing_after_transp"]
            usual = tuple(float(median[index]) for index in self.plans["transpose_backward"])
            reader = self.plans["image_reader_writer"]
            return TrainedInput(
                spacing=tuple(spacing.get(axis) for axis in range(3)),
                usual_spacing=usual,
                ignores_spacing=reader == "NaturalImage2DIO"
                or (reader == "Tiff3DIO" and set(usual) == {1}),
                channels=tuple(map(self._rule, range(self.channels))),
                of_input=self._interpolation("resampling_fn_data"),
                of_result=self._interpolation("resampling_fn_probabilities"),
                reorients=reader.endswith("WithReorient"),
                reader=reader,
                has_regions=bool(self.region_labels),
            )

    def _rule(self, channel: int) -> ChannelRule:
        match scheme := self.configuration["normalization_schemes"][channel]:
            case "ZScoreNormalization":
                is_masked = self.configuration["use_mask_for_norm"][channel]
                return ChannelRule("zscore of nonzero voxels" if is_masked else "zscore")
            case "CTNormalization":
                known = self.plans["foreground_intensity_properties_per_channel"][str(channel)]
                clip = known["percentile_00_5"], known["percentile_99_5"]
                return ChannelRule("fixed", known["mean"], max(known["std"], _LEAST_STD), clip)
            case "RescaleTo01Normalization":
                return ChannelRule("minimum to maximum")
            case "RGBTo01Normalization":
                return RGB_RULE
            case "NoNormalization":
                return ChannelRule("fixed")
        raise unsupported(self.path, f"normalises with {scheme}")

    def _interpolation(self, key: str) -> Interpolation:
        function, options = self.configuration[key], self.configuration[f"{key}_kwargs"]
        orders = options.get("order", 3), options.get("order_z", 0)
        is_usual = function == "resample_data_or_seg_to_shape" and not options.get("is_seg")
        # nnU-Net would cut cubic logits at their extremes, which only the whole result has.
        known = {0, 1, 3} if key == "resampling_fn_data" else {0, 1}
        if not is_usual or {*orders} - known or "separate_z_anisotropy_threshold" in options:
            raise unsupported(self.path, f"resamples with {function} and {options}")
        return Interpolation(*orders, options.get("force_separate_z", False))


def read_folder(config: ModelConfig) -> ResultsFolder:
    """Read the folder that `model.file` names, and refuse what can't be run as nnU-Net runs it."""
    path = Path(str(config.file))
    with understood(path):
        checkpoints = _checkpoints(path, config.folds)
        plans, dataset = (json.loads((path / name).read_bytes()) for name in _DESCRIPTIONS)
        trainer, name, mirror_axes = training_of(checkpoints[0])
        configuration = _with_inherited(plans["configurations"], name)
        if earlier := configuration.get("previous_stage"):
            raise ModelError(
                f"{KEY}: {path} is the cascade {name}, which takes the labels of {earlier} as an "
                f"input. That is not supported. Give the folder of 3d_fullres or of {earlier}."
            )
        if (preprocessor := configuration["preprocessor_name"]) != "DefaultPreprocessor":
            raise unsupported(path, f"preprocesses with {preprocessor}")
        if (manager := plans.get("label_manager", "LabelManager")) != "LabelManager":
            raise unsupported(path, f"makes its labels with {manager}")
        return ResultsFolder(path, checkpoints, trainer, mirror_axes, plans, configuration, dataset)


def trained_input(config: ModelConfig) -> TrainedInput:
    return read_folder(config).trained_input()


def training_of(checkpoint: Path) -> tuple[str, str, tuple[int, ...]]:
    """Return a checkpoint's trainer, its configuration, and the axes that may be mirrored."""
    content = read_checkpoint(str(checkpoint), KEY)
    mirror_axes = tuple(map(int, content.get("inference_allowed_mirroring_axes") or ()))
    return str(content["trainer_name"]), content["init_args"]["configuration"], mirror_axes


def unsupported(path: Path, what: str) -> ModelError:
    return ModelError(
        f"{KEY}: {path} {what}, which can't be rebuilt without nnunetv2.\nExport the net with "
        "torch.export and give that file, with model.overlap, model.voxel_size and input.normalize."
    )


@contextlib.contextmanager
def understood(path: Path) -> Iterator[None]:
    """Turn a missing file, or a missing or odd entry in one, into an error for the user."""
    try:
        yield
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(
            f"{KEY}: {path} is not a whole results folder of nnU-Net v2 ({describe(error)}).\n"
            f"It needs plans.json, dataset.json and fold_N/{_CHECKPOINT}, as training wrote them."
        ) from error


def _checkpoints(path: Path, folds: tuple[int | str, ...]) -> tuple[Path, ...]:
    """Find the chosen folds. The default is every finished one, and `fold_all` only if alone."""
    names = sorted(
        file.parent.name.removeprefix("fold_") for file in path.glob(f"fold_*/{_CHECKPOINT}")
    )
    if not names:
        raise ModelError(
            f"{KEY}: {path} has no fold_N/{_CHECKPOINT}. Let the training finish, or copy "
            "checkpoint_best.pth to that name."
        )
    if missing := [str(fold) for fold in folds if str(fold) not in names]:
        raise ModelError(
            f"model.folds has {missing[0]}, but {path} has no finished fold_{missing[0]}. "
            f"Choose from {first_few(names)}, or remove the key to use every fold."
        )
    numbered = [name for name in names if re.fullmatch(r"\d+", name)]
    chosen = sorted(set(map(str, folds))) or numbered or ["all"]
    return tuple(path / f"fold_{name}" / _CHECKPOINT for name in chosen)


def _with_inherited(configurations: dict[str, Any], name: str) -> dict[str, Any]:
    own: dict[str, Any] = configurations[name]
    parent = own.get("inherits_from")
    return _with_inherited(configurations, parent) | own if parent else own
