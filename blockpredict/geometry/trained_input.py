"""How a model's folder says that its input was resampled and normalised in training."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Literal

from blockpredict.geometry.blocks import Triple, triple

_ANISOTROPIC_FROM = 3


@dataclass(frozen=True)
class ChannelRule:
    """How one channel is normalised. `mean` and `std` are those of a fixed rule."""

    kind: Literal["fixed", "zscore", "zscore of nonzero voxels", "minimum to maximum"]
    mean: float = 0.0
    std: float = 1.0
    clip: tuple[float, float] | None = None

    @property
    def is_masked(self) -> bool:
        """Whether the zeros around the specimen are left out, and stay 0. Enclosed ones count."""
        return self.kind == "zscore of nonzero voxels"


RGB_RULE = ChannelRule("fixed", std=255)


@dataclass(frozen=True)
class Interpolation:
    """The orders of the splines that resample, with another for an axis of thick sections."""

    order: int
    section_order: int
    has_sections: bool | None  # None: if either spacing is anisotropic

    def orders(self, old: Sequence[float], new: Sequence[float]) -> Triple:
        """Return the order of each axis, for going from one spacing to another."""
        thick = self.section_axis(old, new)
        return triple([self.section_order if axis == thick else self.order for axis in range(3)])

    def section_axis(self, old: Sequence[float], new: Sequence[float]) -> int | None:
        """Return the axis whose sections are resampled one by one, if there is one."""
        anisotropic = [s for s in (old, new) if max(s) / min(s) > _ANISOTROPIC_FROM]
        judged = {None: anisotropic[:1], True: [old], False: []}[self.has_sections]
        for spacing in map(list, judged):
            if spacing.count(max(spacing)) == 1:
                return spacing.index(max(spacing))
        return None


@dataclass(frozen=True)
class TrainedInput:
    """What a model was trained on. Spacings are z, y, x, in units that the folder does not name."""

    spacing: tuple[float | None, ...]  # None for the axis across a 2D model's sections
    usual_spacing: tuple[float, ...]  # of the training data, before it was resampled
    ignores_spacing: bool  # the training files had none, so every voxel counted as 1
    channels: tuple[ChannelRule, ...]
    of_input: Interpolation
    of_result: Interpolation
    reorients: bool  # the training files were turned to RAS
    reader: str  # the name of nnU-Net's class
    has_regions: bool

    @property
    def hashed(self) -> tuple[object, ...]:
        """What a model's digest covers. The last two fields show in a plan in other ways."""
        return astuple(self)[:-2]
