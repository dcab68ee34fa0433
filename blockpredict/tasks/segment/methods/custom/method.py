"""The keys of `custom`, its passes, and the stage that calls the user's function."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from funlib.geometry import Coordinate, Roi
from pydantic import Field, NonNegativeInt, model_validator

from blockpredict.config.fields import Arguments, Factory, OneOrList, Shape, Workdir
from blockpredict.errors import ConfigError, StopRunError
from blockpredict.geometry.blocks import BlockGrid, Triple, ceil_div, slices_of, triple
from blockpredict.machine.devices import take_device
from blockpredict.plans import Code
from blockpredict.stages.stage import BlockProcessor, StageContext
from blockpredict.tasks.segment.block_input import BlockInput
from blockpredict.tasks.segment.fragments import Fragments, Labels
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.methods.custom.segmenter import Segmenter
from blockpredict.tasks.segment.methods.custom.tiles import Tiling
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.stages import FirstCut, FirstCutter, Pass
from blockpredict.tasks.segment.stitching import StitchingMethod, StitchSettings
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

_TILE_2D, _CONTEXT_2D = (1, 1024, 1024), (0, 64, 64)
_TILE_3D, _CONTEXT_3D = (64, 256, 256), (16, 32, 32)
_BLOCK_VOXELS = 2**22


class CustomSettings(StitchSettings):
    """For any other segmenter, such as StarDist: it runs on tiles, whose labels are joined.

    Tiles lie on one grid from the ROI's corner, and see nothing outside the ROI. A mask makes
    background before they are joined.
    """

    has_threshold, runs_code = False, True

    factory: Factory
    """`file.py:name` or `package.module:name`: it returns a function from an image to labels."""
    args: Arguments = Field(default={})
    """The factory's keyword arguments: numbers, text, lists and mappings."""
    workdir: Workdir = None
    """The folder in which the factory is called, as `model.workdir` is."""
    tile: Shape | None = None
    """The shape of a tile's core; two numbers mean sections. Left out: `[1024, 1024]` for an image
    or with `stitch`, else `[64, 256, 256]`. Blocks are whole tiles."""
    context: OneOrList[NonNegativeInt] | None = None
    """How far a tile sees beyond its core, as one number or for each axis; else 64 on sections, or
    `[16, 32, 32]`."""

    @model_validator(mode="after")
    def _sections_for_stitch(self) -> Self:
        if isinstance(self.context, tuple) and len(self.context) not in (2, 3):
            raise ValueError("needs `context` to be one number, or one for each axis")
        if self.stitch and not self.tiling((2, 1, 1)).is_of_sections:
            raise ValueError(
                "has `stitch`, which links sections; give `tile` and `context` as y, x"
            )
        return self

    def tiling(self, shape: Triple) -> Tiling:
        """Return the tiles of a volume. Two numbers are y and x, and mean sections."""
        context = self.context
        is_flat = shape[0] == 1 or self.stitch or (isinstance(context, tuple) and len(context) == 2)
        tile = (1, *self.tile)[-3:] if self.tile else _TILE_2D if is_flat else _TILE_3D
        if context is None:
            context = _CONTEXT_2D if tile[0] == 1 else _CONTEXT_3D
        elif isinstance(context, int):
            context = (context * (tile[0] > 1), context, context)
        grid = BlockGrid(shape, triple(list(map(min, tile, shape))))
        return Tiling(grid, triple((0, *context)[-3:]))


class TileCut(FirstCut):
    """Calls the user's function on each tile of a block."""

    needs_gpu = True

    def mask_region(self, block: Roi) -> Roi:
        tile = Custom(self.plan).tiling.grid.block_shape
        return super().mask_region(block.snap_to_grid(Coordinate(tile)))

    def open(self, context: StageContext) -> BlockProcessor:
        return _TileCutter(self, context)


class Custom(StitchingMethod[CustomSettings]):
    """Keeps each tile's core, and joins labels that match where two tiles both see."""

    Settings, first_cut = CustomSettings, TileCut

    def __init__(self, plan: SegmentPlan) -> None:
        super().__init__(plan)
        self.tiling = self.settings.tiling(plan.shape)
        self.before_tile: Callable[[int], None] = lambda _: None  # is told how many follow

    @classmethod
    def default_block(
        cls, settings: CustomSettings, volume: Volume, shape: Triple
    ) -> Sequence[int]:
        tile = cls.block_unit(settings, shape)
        counts = capped(list(map(ceil_div, shape, tile)), _BLOCK_VOXELS // math.prod(tile))
        return triple(Coordinate(counts) * Coordinate(tile))

    @classmethod
    def block_unit(cls, settings: CustomSettings, shape: Triple) -> Triple:
        return settings.tiling(shape).grid.block_shape

    def load_code(self, sources: Sources, device: str = "cpu") -> SegmentPlan:
        key = self.settings.factory, self.settings.args, self.settings.workdir, device
        if sources.kept.get("segmenter", [None])[0] != key:
            sources.kept.pop("segmenter", None)  # first, to make room
            sources.kept["segmenter"] = key, Segmenter.load(*key)
        self._segmenter: Segmenter = sources.kept["segmenter"][1]
        found = {"code_digest": self._segmenter.digest, "code": Code(files=self._segmenter.files)}
        return self.plan.model_copy(update=found)

    def check(self, sample: InputSample) -> None:
        for key in ("tile", "context"):
            if (
                isinstance(given := getattr(self.settings, key), tuple)
                and len(given) > self.plan.ndim
            ):
                raise ConfigError(
                    f"segment.{key} is {list(given)}, but the input is 2D. Give y, x."
                )

    def fingerprint(self) -> dict[str, Any]:
        return {
            "the name in segment.factory": self.settings.factory.rpartition(":")[2],
            "the hash of its source and of the files in segment.args": self.plan.code_digest,
        }

    def fragment_settings(self) -> dict[str, Any]:
        own = self.settings.args, self.tiling, self.plan.inputs[0].normalization.clip
        return {"method": self.settings.method, "own": own, **self.fingerprint()}

    @property
    def context(self) -> Triple:
        return self.tiling.context

    @property
    def joins_sections(self) -> bool:
        return self.stitches or not self.tiling.is_of_sections

    @property
    def why_inexact(self) -> tuple[str, ...]:
        tile = list(self.tiling.grid.block_shape[-self.plan.ndim :])
        return (f"the function sees tiles of {tile}, with their context",) * bool(
            self.tiling.cut_axes
        )

    def own_passes(self) -> list[Pass]:
        return [
            Pass("tiles", self.context, self.label_block, "merge", self.merge),
            Pass("pieces", (0, 0, 0), self._join, "merge", self.merge, self.report, "fragments"),
        ]

    def label_block(self, given: BlockInput) -> Fragments:
        following = reversed(range(len(self.tiling.within(given.block))))

        def segment(tile: int) -> Labels | None:
            self.before_tile(next(following))
            core, seen, inside = self.tiling.grid.roi(tile), self.tiling.seen(tile), given.inside
            if inside is not None and not inside[slices_of(core, given.read)].any():
                return None  # as in a masked block
            part, linear = slices_of(seen, given.read), given.normalization
            image = given.values[:, *part].astype(np.float32)
            image = image.clip(*linear.clip) if linear.clip else image
            scale, shift = np.array([linear.scale, linear.shift], np.float32)[..., None, None, None]
            labels = self._segmenter.labels(image * scale + shift, self.plan.describe_region(seen))
            return labels if inside is None else labels * inside[part]

        return self.tiling.stored(given.block, segment)

    def _join(self, given: BlockInput) -> Fragments:
        assert given.fragments
        return self.tiling.joined(given.block, given.fragments)

    def report(self, counters: Counter[str]) -> Iterator[str]:
        context = list(self.context[-self.plan.ndim :])
        if count := counters["large"]:
            yield (
                f"About {count:,} object(s) reach further beyond a tile than segment.context, "
                f"{context}, and may be split or misshapen. Raise it above the largest one's size."
            )
        if count := counters["unmatched"]:
            yield (
                f"{count:,} label(s) cross into the next tile, match none there, and are cut at "
                f"its face. Raise segment.context, {context}, or segment.tile."
            )


class _TileCutter(FirstCutter):
    computes_alone = True  # the user's function need not be thread-safe

    def __init__(self, stage: TileCut, context: StageContext) -> None:
        self._method, self.device = Custom(stage.plan), take_device(context.slot)[0]
        self.device_type = self.device.partition(":")[0]
        if (
            self._method.load_code(context.sources, self.device).code_digest
            != stage.plan.code_digest
        ):
            raise StopRunError(
                "The source of segment.factory, or a file in segment.args, changed after the run "
                "was planned. Restore it, or start again with --overwrite."
            )
        super().__init__(replace(stage, how=self._method.own_passes()[0]), context)

    def compute(
        self, block: tuple[int, BlockInput], before_pass: Callable[[int], None]
    ) -> Fragments | None:
        self._method.before_tile = before_pass
        return super().compute(block, before_pass)
