"""What a segmentation method is. `tables.METHODS` has a subclass for each `segment.method`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from blockpredict import tables
from blockpredict.config import SegmentConfig
from blockpredict.geometry.blocks import BlockGrid, Triple
from blockpredict.plans import Plan
from blockpredict.stages.stage import Stage
from blockpredict.tasks.segment.block_input import BlockInput
from blockpredict.tasks.segment.filling import filled
from blockpredict.tasks.segment.fragments import Fragments, relabelled
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.merging import FragmentTables, Tables, merge_named
from blockpredict.tasks.segment.numbering import Objects
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.stages import (
    Cut,
    FirstCut,
    LabelCut,
    LaterCut,
    Merge,
    Pass,
    Recut,
    Relabel,
)
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

_BLOCK_VOXELS = 2**23

OwnSettings = TypeVar("OwnSettings", bound=SegmentConfig)


class Method(ABC, Generic[OwnSettings]):
    """Cuts each block into fragments, and merges the fragments of a time point into objects.

    The config imports a method for its `Settings`, so it imports scipy and numba only to compute.
    """

    Settings: type[OwnSettings]
    first_cut: ClassVar[type[FirstCut]] = FirstCut

    def __init__(self, plan: SegmentPlan) -> None:
        self.plan, self.settings = plan, cast(OwnSettings, plan.settings)

    def resolved(self, volume: Volume) -> SegmentPlan:
        """Return the plan with what the method takes from the input's metadata."""
        return self.plan

    def load_code(self, sources: Sources, device: str = "cpu") -> SegmentPlan:
        """Load the user's code that `label_block` calls. Return the plan with its hash."""
        return self.plan

    @abstractmethod
    def check(self, sample: InputSample) -> None:
        """Refuse an input that it can't segment."""

    @classmethod
    def default_block(cls, settings: OwnSettings, volume: Volume, shape: Triple) -> Sequence[int]:
        """Return the shape of a block, for a config that has none."""
        return capped(shape, _BLOCK_VOXELS)

    @classmethod
    def block_unit(cls, settings: OwnSettings, shape: Triple) -> Triple:
        """Return the shape of which a block must be a multiple."""
        return 1, 1, 1

    @property
    def why_inexact(self) -> tuple[str, ...]:
        """Why its labels may differ from those of one pass over the whole volume."""
        return ()

    @property
    def context(self) -> Triple:
        """How many voxels around a block `label_block` needs."""
        return 0, 0, 0

    @property
    def joins_sections(self) -> bool:
        """Whether an object can lie in several sections."""
        return True

    @property
    def usual_fill(self) -> int:
        """The default of `segment.fill`."""
        return 0

    @abstractmethod
    def label_block(self, given: BlockInput) -> Fragments:
        """Cut a block into fragments, and say what joins them: see `Fragments.named`."""

    def merge(self, fragments: FragmentTables) -> Objects:
        """Join the fragments of all blocks. By default, that goes by their names and links."""
        return merge_named(fragments, self.settings.min_size)

    def contacts_left(self, tables: Tables) -> int:
        """Return how many contacts a block leaves to be merged in bands, for the estimate."""
        return 0

    def report(self, counters: Counter[str]) -> Iterable[str]:
        """Return warnings of split objects, given the sums of a time point's `Fragments.count`."""
        return ()

    def passes(self) -> list[Pass]:
        """Return its passes over the input. Each is given the objects of the one before."""
        return [Pass("pieces", self.context, self.label_block, "merge", self.merge, self.report)]

    def stages(self) -> list[Stage[Plan]]:
        """Return a cut and a merge for each pass, and then the stage that writes the labels.

        A method may have others, if they give the same objects and the last merge is `merge`.
        """
        first, *later = self.passes()
        cut: Cut = self.first_cut.of(self.plan, first, self.fragment_settings())
        stages: list[Stage[Plan]] = [cut]
        for each in later:
            if each.takes == "fragments":
                stages.append(cut := Recut.of(cut, each))
            else:
                kind = LabelCut if each.takes == "labels" else LaterCut
                stages += [merge := Merge.of(cut), cut := kind.of(merge, each)]
        return [*stages, merge := Merge.of(cut), Relabel.of(merge)]

    def fragment_settings(self) -> dict[str, Any]:
        """Return the settings on which `label_block` depends, as they are resolved."""
        return self.settings.for_fragments

    def fingerprint(self) -> dict[str, Any]:
        """Return what it has resolved and must not change, by the names in a refusal."""
        return {}

    @property
    def shown(self) -> list[int]:
        """The channels whose mean `preview` draws under the objects."""
        return [0]

    def other_thresholds(self) -> list[float]:
        """Return those that `preview` tries too."""
        own = self.settings.threshold
        unit = 1 if 0 <= own <= 1 else abs(own)
        near = (round(own + step * unit, 6) for step in (-0.2, 0.2) if self.settings.has_threshold)
        return [each for each in near if unit != 1 or 0 < each < 1]

    def segment_whole(self, given: BlockInput) -> NDArray[np.int64]:
        """Return the labels of a volume that is all in one block."""
        grid = BlockGrid(self.plan.shape, self.plan.shape)
        for each in self.passes():
            fragments = each.label_block(given)
            stored = {"labels": fragments.labels, **fragments.tables}
            objects = each.merge(cut := FragmentTables(grid, [stored].__getitem__))
            labels = relabelled(
                fragments.labels, dict(objects.labels).get(0, np.zeros(0)), np.int64
            )
            given = replace(given, earlier=labels, fragments=cut)
        return filled(labels.view(np.uint64), given.inside, self.plan.fill).view(np.int64)


def method_of(plan: SegmentPlan) -> Method[SegmentConfig]:
    method: Method[SegmentConfig] = tables.load(tables.METHODS[plan.settings.method])(plan)
    return method
