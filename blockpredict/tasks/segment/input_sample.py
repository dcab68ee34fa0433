"""A look at a segmentation's input before the run, and the checks that methods share."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.errors import ConfigError, VolumeError
from blockpredict.geometry.volume_info import Normalization
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.volumes.sampling import spread_boxes
from blockpredict.volumes.sources import Sources

_BOX, _BOXES = (16, 64, 64), 8


class InputSample:
    """A few boxes of the ROI, at the first, the middle and the last time point."""

    def __init__(self, plan: SegmentPlan, sources: Sources) -> None:
        self._plan, self._sources, self.volume = plan, sources, sources.inputs[0]

    def boxes(self) -> Iterator[tuple[NDArray[Any], Normalization]]:
        """Yield the stored values of each box, and what they stand for."""
        plan = self._plan
        for time in sorted({0, plan.time_count // 2, plan.time_count - 1}):
            (volume,) = self._sources.at(plan, time).inputs
            for box in spread_boxes(plan.shape, _BOX, _BOXES):
                try:
                    yield volume.read(box + plan.corner), plan.normalizations(time)[0]
                except Exception:  # Each library has its own. The block's read will report it.
                    continue

    def check_channels(self, count: int, takes: str) -> None:
        if self.volume.info.channels != count:
            raise ConfigError(
                f"segment.method {self._plan.settings.method} takes {takes}, but the input has "
                f"{self.volume.info.channels}. Choose with input.channels."
            )

    def check_probabilities(self, channels: Sequence[int]) -> None:
        """Refuse values such as logits. Each block checks too."""
        for values, linear in self.boxes() if channels else ():
            for channel in set(channels):
                meant = (
                    np.nan_to_num(values[channel]) * linear.scale[channel] + linear.shift[channel]
                )
                if meant.min() < -0.01 or meant.max() > 1.01:
                    raise VolumeError(
                        f"Channel {channel} of the input has values from {meant.min():.3g} to "
                        f"{meant.max():.3g}, but this method needs 0 to 1. Predict with "
                        "`activation: sigmoid`, or set input.normalize."
                    )

    def check_is_no_class_map(self) -> None:
        """Refuse labels, or 0 and 1, that the default scaling would put below the threshold."""
        volume, plan = self.volume, self._plan
        if volume.dtype.kind != "u" or volume.value_range or plan.config.input[0].normalize:
            return
        top = np.iinfo(volume.dtype).max
        highest = max((int(values.max()) for values, _ in self.boxes()), default=0)
        is_class_map = volume.info.run_id or highest == 1
        if is_class_map and max(highest, 1) <= plan.settings.threshold * top:
            raise ConfigError(
                f"The input holds classes, but its values are divided by {top}, which puts them "
                "below segment.threshold. To compare them as they are, set `input.normalize: none`."
            )
