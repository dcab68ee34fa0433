"""The stages of a segmentation: pieces, merge and relabel. `seeded` grows and merges once more."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.geometry.blocks import BlockGrid, Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext
from blockpredict.tasks.segment.piece_files import PieceFiles

_WORKING_BYTES_PER_VOXEL = 24
_VOXELS_PER_TIMEOUT = 2e9  # that a merge surely handles within the shortest default timeout


class Segment(Stage):
    """The base of the stages that a `segment` job has before its output is written."""

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        if plan.config.segment is None:
            return []
        kinds: dict[str, type[Stage]] = {"pieces": Cut}
        if plan.config.segment.method == "seeded":
            kinds = {"seeds": Cut, "join": Merge, "grow": Grow}
        kinds["merge"], kinds["s0"] = Merge, Relabel
        stages: list[Stage] = []
        for name, kind in kinds.items():
            stage = kind(
                plan=plan,
                number=len(earlier) + len(stages),
                name=name,
                title="Labels" if kind is Relabel else name.capitalize(),
                grid=BlockGrid(plan.shape, plan.shape) if kind is Merge else plan.grid(),
                needs=stages[-1] if stages else None,
            )
            stages.append(stage)
        return stages

    @property
    def block_bytes(self) -> int:
        return math.prod(self.plan.grid().roi(0).shape) * _WORKING_BYTES_PER_VOXEL


class Cut(Segment):
    """Cuts each block into pieces: components, or fragments with their contacts."""

    @property
    def context(self) -> int:
        return self.plan.piece_context

    def files(self, folder: RunFolder) -> PieceFiles:
        return PieceFiles.reusable(folder.path, self.plan)

    def fingerprint(self) -> dict[str, object]:
        plan = self.plan
        return {"the affinities' channels and signs": plan.edges, "segment.smooth": plan.smooth}

    def missing(self, folder: RunFolder) -> Flags:
        return ~self.files(folder).present(self.count)

    def blocks_seeing(self, roi: Roi) -> Flags:
        more, side = Coordinate((self.context,) * 3), Coordinate(self.grid.block_shape)
        seen = (roi - self.plan.corner).grow(more, more).intersect(Roi((0, 0, 0), self.grid.shape))
        flags = np.zeros(self.grid.counts, bool)
        if not seen.empty:
            flags[(seen.snap_to_grid(side) / side).to_slices()] = True
        return flags.ravel()

    def blocks_seeing_mask(self, flags: Flags) -> Flags:
        from scipy import ndimage

        sides = [2 * math.ceil(self.context / side) + 1 for side in self.grid.block_shape]
        return np.asarray(ndimage.maximum_filter(flags.reshape(self.grid.counts), sides).ravel())

    def open(self, context: StageContext) -> BlockProcessor:
        from blockpredict.tasks.segment.processors import Cutter  # scipy is slow to import

        return Cutter(self, context)


class Grow(Segment):
    """Grows the finished seeds through the foreground of each block."""

    follows_mask = True

    def files(self, folder: RunFolder) -> PieceFiles:
        return PieceFiles(folder.state(self.plan) / f"{self.name}-pieces")

    def missing_sources(self, folder: RunFolder) -> list[tuple[Stage, Flags]]:
        return _missing_labels(self.needs, folder)

    def missing(self, folder: RunFolder) -> Flags:
        return ~self.files(folder).present(self.count)

    def open(self, context: StageContext) -> BlockProcessor:
        from blockpredict.tasks.segment.processors import Grower

        return Grower(self, context)


class Merge(Segment):
    """Joins the pieces of the stage before it into objects. It is one block, on one worker."""

    @property
    def source(self) -> Cut | Grow:
        assert isinstance(self.needs, Cut | Grow)
        return self.needs

    def file(self, folder: RunFolder) -> Path:
        return folder.state(self.plan) / f"{self.name}.zip"

    def missing(self, folder: RunFolder) -> Flags:
        return np.array([not self.file(folder).exists()])

    def missing_sources(self, folder: RunFolder) -> list[tuple[Stage, Flags]]:
        return [(self.source, self.source.missing(folder))]

    def timeout_seconds(self) -> float:
        blocks = self.plan.config.blocks
        longer = 1 if blocks.timeout else max(1, math.prod(self.plan.shape) / _VOXELS_PER_TIMEOUT)
        return blocks.timeout_seconds * longer

    def describe_block(self, index: int) -> str:
        return "the merge of all pieces"

    def open(self, context: StageContext) -> BlockProcessor:
        from blockpredict.tasks.segment.processors import Merger

        return Merger(self, context)


class Relabel(OutputStage):
    """Writes each block with the labels of its pieces' objects."""

    follows_mask = True

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        return []  # `Segment` plans it, as the last of its stages

    def missing_sources(self, folder: RunFolder) -> list[tuple[Stage, Flags]]:
        return _missing_labels(self.needs, folder)

    def open(self, context: StageContext) -> BlockProcessor:
        from blockpredict.tasks.segment.processors import Relabeller

        return Relabeller(self, context)


def _missing_labels(merge: Stage | None, folder: RunFolder) -> list[tuple[Stage, Flags]]:
    """Return what is missing of a merge's objects, and of the pieces that they are made of."""
    assert isinstance(merge, Merge)
    return [(merge, merge.missing(folder)), *merge.missing_sources(folder)]
