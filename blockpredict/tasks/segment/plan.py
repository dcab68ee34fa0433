"""The plan of a segmentation."""

from typing import Any

from blockpredict import tables
from blockpredict.config import SegmentConfig
from blockpredict.geometry.blocks import Triple
from blockpredict.plans import Plan

Edge = tuple[int, int]  # the channel of an affinity, and the sign of its offset


class SegmentPlan(Plan):
    """A job that turns its input into objects."""

    task: str = "segment"
    edges: tuple[Edge | None, ...] = ()  # of a method that takes affinities: along z, y and x
    reach: int = 0  # of `flows`
    code_digest: str | None = None  # of `custom`
    fill: Triple = (0, 0, 0)  # the steps along each axis by which the objects grow
    firm_edges: bool = True  # false if an earlier release made the fragments of `agglomerate`
    # What `block_shape` would be with no `blocks.shape` and no `output.chunks`, where it is known.
    default_block_shape: Triple | None = None

    @property
    def settings(self) -> SegmentConfig:
        assert self.config.segment
        return self.config.segment

    @property
    def stores_voxels(self) -> bool:
        return not (self.settings.keeps_ids and self.outputs[0].format == "table")

    @property
    def why_inexact(self) -> tuple[str, ...]:
        return (*self._method().why_inexact, *super().why_inexact)

    def fingerprint(self) -> dict[str, Any]:
        return {**self._method().fingerprint(), "segment.fill": max(self.fill)}

    def _method(self) -> Any:
        return tables.load(tables.METHODS[self.settings.method])(self)
