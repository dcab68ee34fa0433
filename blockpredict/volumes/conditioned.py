"""An input that is clipped, resampled and normalised as its model's folder says."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import Config, InputConfig, NormalizeConfig
from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError, VolumeError
from blockpredict.plans.facts import Normalization, Resampling, VolumeFacts
from blockpredict.plans.trained_input import ChannelRule, TrainedInput
from blockpredict.volumes.normalization import is_mapped, nonzero_box, sample_scope, sample_voxels
from blockpredict.volumes.resampled import ResampledVolume, check_factor, model_grid
from blockpredict.volumes.volume import Volume

_LEAST_WIDTH = 1e-8
_ODD_FACTOR = 4  # between the input's spacing and that of the training data
_UNLIMITED = (-math.inf, math.inf)


class ConditionedVolume(ResampledVolume):
    """A volume whose channels each follow a rule. What is not linear in it precedes resampling."""

    def __init__(
        self, given: Volume, facts: VolumeFacts, setting: InputConfig, rules: Sequence[ChannelRule]
    ) -> None:
        super().__init__(given, given, facts)
        how = setting.normalize
        self._rules = () if how == "none" or is_mapped(how) else rules
        limits = [rule.clip or _UNLIMITED for rule in self._rules] or [_UNLIMITED]
        self._limits = np.array(limits, self.dtype).T[..., None, None, None]
        if isinstance(how, NormalizeConfig) and how.clip:
            self._limits = self._limits.clip(*how.clip)
        if given.dtype.kind in "ui":
            self._limits = self._limits.clip(np.iinfo(given.dtype).min, np.iinfo(given.dtype).max)
        self._outside: dict[int, float] = {}  # by channel: what stands in where all channels are 0

    def read(self, roi: Roi) -> np.ndarray:
        voxels = super().read(roi)
        return voxels.clip(*self._limits, out=voxels)  # a cubic spline overshoots

    def _read_level(self, roi: Roi) -> np.ndarray:
        raw = super()._read_level(roi)
        voxels: np.ndarray = raw.astype(self.dtype).clip(*self._limits)
        if self._outside:
            is_outside = ~raw.any(0)
            for channel, value in self._outside.items():
                voxels[channel, is_outside] = value
        return voxels

    def normalized_by(self, normalization: Normalization) -> Self:
        other = copy.copy(self)
        other._outside = {
            channel: -normalization.shift[channel] / normalization.scale[channel]
            for channel, rule in enumerate(self._rules)
            if rule.kind == "zscore of nonzero voxels"
        }
        return other

    def own_normalization(self) -> Normalization | None:
        if not self._rules:
            return None
        is_measured = any(rule.kind != "fixed" for rule in self._rules)
        pairs, remark = [(rule.mean, rule.std) for rule in self._rules], ""
        if is_measured and self.is_written:
            pairs, remark = self._measure()
        texts = [
            f"clipped to {format_list(rule.clip)}, " if rule.clip else "" for rule in self._rules
        ]
        for channel, (rule, (zero, width)) in enumerate(zip(self._rules, pairs, strict=True)):
            is_known = rule.kind == "fixed" or self.is_written
            texts[channel] += rule.kind + f" (less {zero:g}, over {width:g})" * is_known
        return Normalization(
            scale=tuple(1 / width for _, width in pairs),
            shift=tuple(-zero / width for zero, width in pairs),
            description=f"as in training: {'; '.join(texts)}{remark}",
            is_measured=is_measured,
        )

    def _measure(self) -> tuple[list[tuple[float, float]], str]:
        """Return each channel's zero and width, and a remark on how they were measured."""
        sample, scope = sample_voxels(self._level, skip_unreadable=False), sample_scope(self._level)
        is_nonzero, pairs, remark = sample.any(0), [], f", from {scope}"
        has_zeros = is_nonzero.any() and not is_nonzero.all()
        if has_zeros and (box := nonzero_box(self._level)) != self._level.roi:
            sample = sample_voxels(self._level, skip_unreadable=False, within=box)
            is_nonzero, remark = sample.any(0), f"{remark}, without its border of zeros"
        for rule, raw, low, high in zip(self._rules, sample, *self._limits, strict=True):
            if rule.kind == "fixed":
                pairs.append((rule.mean, rule.std))
                continue
            raw = raw[is_nonzero] if rule.kind == "zscore of nonzero voxels" else raw
            values = raw[np.isfinite(raw)].astype(self.dtype).clip(low.item(), high.item())
            if not values.size:
                raise VolumeError(
                    f"{self.key} has no value in {scope} to take a {rule.kind} from. Check the "
                    f"data, or set {self.key}.normalize to fixed values."
                )
            if rule.kind == "minimum to maximum":
                zero, width = float(values.min()), float(np.ptp(values))
            else:
                zero = float(values.mean(dtype=np.float64))
                values -= zero
                width = math.sqrt(np.square(values, out=values).mean(dtype=np.float64))
            pairs.append((zero, max(width, _LEAST_WIDTH)))
        return pairs, remark


def as_trained(volumes: Sequence[Volume], config: Config, trained: TrainedInput) -> list[Volume]:
    """Bring the one input to the model's spacing, in the nearest whole number of voxels."""
    try:
        _check_inputs(volumes, config.input[0], trained)
        (given,) = volumes
        return [
            ConditionedVolume(
                given, _facts(given, config, trained), config.input[0], trained.channels
            )
        ]
    except BaseException:
        for volume in volumes:
            volume.close()
        raise


def _check_inputs(volumes: Sequence[Volume], setting: InputConfig, trained: TrainedInput) -> None:
    if len(volumes) > 1:
        raise ConfigError(
            f"An nnU-Net takes one input, but there are {len(volumes)}. Give the files of its "
            "channels as one: `input: {path: [a_0000.nii, a_0001.nii]}`."
        )
    if (count := volumes[0].facts.channels) != len(trained.channels):
        raise ConfigError(
            f"The nnU-Net takes {len(trained.channels)} channel(s), but the input has {count}. "
            "Choose them with input.channels, or list a file for each as input.path."
        )
    if setting.resample != "linear":
        raise ConfigError("input.resample is set, but an nnU-Net's plans decide that. Remove it.")


def _facts(given: Volume, config: Config, trained: TrainedInput) -> VolumeFacts:
    facts = given.facts
    old, new, warnings = _spacings(given, config, trained)
    shape = [max(1, round(a / b * n)) for a, b, n in zip(old, new, facts.shape, strict=True)]
    if trained.reorients:
        warnings.append("The nnU-Net was trained on RAS, but the input is fed as it is stored.")
    update: dict[str, object] = {
        "dtype": np.result_type(facts.dtype, np.float32).name,
        "warnings": (*facts.warnings, *warnings),
    }
    if tuple(shape) != facts.shape:
        rows = list(zip(facts.voxel_size, facts.chunk_shape, facts.shape, shape, strict=True))
        update |= {
            "shape": tuple(shape),
            "voxel_size": tuple(size * (n / m) for size, _, n, m in rows),
            "chunk_shape": tuple(min(math.ceil(side * m / n), m) for _, side, n, m in rows),
            "resampled": Resampling(
                given=facts,
                level=facts,
                method="spline",
                orders=trained.of_input.orders(old, new),
                orders_back=trained.of_result.orders(new, old),
            ),
        }
    return facts.model_copy(update=update)


def _spacings(
    given: Volume, config: Config, trained: TrainedInput
) -> tuple[list[float], list[float], list[str]]:
    """Return the input's spacing and the model's, in the same units, and any warnings."""
    facts, model, first = given.facts, config.model, 3 - given.facts.ndim
    usual, asked = trained.usual_spacing, list(trained.spacing)
    has_none = facts.origins["voxel_size"] == "default" and set(usual[first:]) == {1}
    if not model.voxel_size and (trained.ignores_spacing or has_none):
        if model.units:
            raise ConfigError(
                "model.units is set, but the nnU-Net counts this input in voxels. Remove it, or "
                "give the size of the voxels that it was trained on as model.voxel_size."
            )
        return [1.0] * 3, [1.0 if i < first else n or 1.0 for i, n in enumerate(asked)], []
    # nnU-Net's sizes from a NIfTI header have been through float32, which can decide a rounding.
    old = [float(np.float32(n)) if facts.format == "nifti" else n for n in facts.voxel_size]
    sizes = model.voxel_size or tuple(n or 1.0 for n in asked[first:])
    grid = model_grid(model.model_copy(update={"voxel_size": sizes}), given)
    is_kept = [i < first or (not model.voxel_size and asked[i] is None) for i in range(3)]
    new = [a if kept else b for a, b, kept in zip(old, grid.voxel_size, is_kept, strict=True)]
    factor = max(max(a / b, b / a) for a, b in zip(old, new, strict=True))
    check_factor(factor, given, grid)
    pairs = [pair for *pair, kept in zip(old, usual, is_kept, strict=True) if not kept]
    is_odd = all(max(a / b, b / a) >= _ODD_FACTOR for a, b in pairs)
    warning = (
        f"The nnU-Net was trained on a spacing of about {format_list(usual[first:])}, far from the "
        "input's. If its units are others, set model.units; if it had none, model.voxel_size."
    )
    return old, new, [warning] * (is_odd and not model.units and not model.voxel_size)
