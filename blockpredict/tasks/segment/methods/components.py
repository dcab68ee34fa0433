"""`method: components`."""

from typing import Self

from pydantic import model_validator

from blockpredict.config import SegmentConfig
from blockpredict.tasks.segment.block_input import BlockInput, fraction
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.merging import FragmentTables, merge_touching
from blockpredict.tasks.segment.method import Method
from blockpredict.tasks.segment.numbering import Objects


class ComponentsSettings(SegmentConfig):
    """For objects that don't touch: connected voxels above the threshold."""

    boundaries: bool = False
    """The input is one channel that is high between objects. 1 less its value is used."""

    @model_validator(mode="after")
    def _threshold_of_boundaries(self) -> Self:
        return self.with_threshold_on_0_to_1() if self.boundaries else self


class Components(Method[ComponentsSettings]):
    """An object is a connected set of voxels above the threshold."""

    Settings = ComponentsSettings

    def check(self, sample: InputSample) -> None:
        if self.settings.boundaries:
            sample.check_channels(1, "one channel of boundaries")
            sample.check_probabilities([0])
        else:
            sample.check_channels(1, "one channel")
        sample.check_is_no_class_map()

    def label_block(self, given: BlockInput) -> Fragments:
        threshold = self.settings.threshold
        if self.settings.boundaries:
            within = 255 - given.as_uint8(0, is_boundary=True)
            chosen = given.within_mask(within > 255 * fraction(threshold) // 1)
        else:
            chosen = given.above(0, threshold)
        return Fragments.connected(chosen, given.block, self.plan.shape)

    def merge(self, fragments: FragmentTables) -> Objects:
        return merge_touching(fragments, self.settings.min_size)
