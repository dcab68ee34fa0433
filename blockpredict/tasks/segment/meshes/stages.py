"""The stages of `output.meshes`: mesh each block, gather each shard, and write `info`."""

import io
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray
from pydantic import StrictBool

from blockpredict.config.fields import Location
from blockpredict.errors import ConfigError, require_extra
from blockpredict.geometry.blocks import BlockGrid, Flags, round_up, slices_of, triple
from blockpredict.geometry.units import convert
from blockpredict.outputs.arrays import Outputs, stopping_at_lasting_faults
from blockpredict.outputs.store import corner_of
from blockpredict.plans import Plan
from blockpredict.stages.extra import Extra
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.small_files import SmallFiles
from blockpredict.stages.stage import (
    BlockProcessor,
    Stage,
    StageContext,
    Written,
    everything,
    overlapping,
)
from blockpredict.tasks.segment.meshes.folder import PROPERTIES, MeshFolder, MeshInfo, Shards
from blockpredict.tasks.segment.meshes.layout import (
    MINISHARD_BITS,
    QUANTIZATION_BITS,
    Layout,
    largest,
)
from blockpredict.tasks.segment.ranges import Scratch

_LIBRARIES = ("bioimage_cpp", "pyfqmr", "DracoPy", "mmh3")
_BYTES_PER_CELL_VOXEL = 400  # while a surface with a triangle for each voxel is simplified
_VOXELS_PER_TIMEOUT = 1e11  # one object, and so one shard, may reach through the whole volume


class Meshes(Extra):
    """For `segment`: `true` adds meshes to a precomputed output. A path gives them a folder of
    their own, for any output."""

    Setting = StrictBool | Location
    task, purpose = "segment", "draws objects"

    def check(self, setting: bool | str, plan: Plan) -> None:
        output = plan.outputs[0]
        if plan.time_points:
            raise ConfigError(
                "output.meshes would need a time axis, which the format lacks. Set input.time to "
                "one number, or to `{t}` of a `for_each`."
            )
        if plan.ndim == 2:
            raise ConfigError("output.meshes needs a volume, but the input is 2D. Remove the key.")
        if setting is True and output.format != "precomputed":
            raise ConfigError(
                f"`meshes: true` adds them to a precomputed volume, and {output.path} is none. "
                "Give them a folder of their own, as in `meshes: out/meshes`."
            )
        convert(1, plan.units, "nm")  # refuses a unit that is no length
        for library in _LIBRARIES:
            require_extra(library, "meshes")

    def folders(self, setting: bool | str) -> dict[str, str]:
        in_volume = {"mesh": "mesh", "segment_properties": f"mesh/{PROPERTIES}"}
        return in_volume if setting is True else {}

    def stages(self, setting: bool | str, earlier: Mapping[str, Stage[Plan]]) -> list[Stage[Plan]]:
        labels = cast(OutputStage[Plan], earlier["s0"])
        plan = labels.plan
        layout = Layout.of(plan.shape, plan.voxel_size)
        location = setting if isinstance(setting, str) else f"{plan.outputs[0].path}/mesh"
        folder = MeshFolder(location, plan, layout)
        blocks = BlockGrid(plan.shape, triple([*map(round_up, plan.block_shape, layout.cell)]))
        surfaces = Surfaces(
            plan=plan,
            name="surfaces",
            title="Surfaces",
            blocks=blocks,
            product=SmallFiles(plan, "surfaces", ".bin"),
            needs=(overlapping(labels, blocks, context=1),),
            labels=labels,
            layout=layout,
        )
        shards = Gather(
            plan=plan,
            name="mesh-shards",
            title="Meshes",
            blocks=BlockGrid((layout.shards, 1, 1), (1, 1, 1)),
            product=Shards(folder),
            needs=(everything(surfaces),),
            surfaces=surfaces,
        )
        info = Describe(
            plan=plan,
            name="mesh-info",
            title="Mesh info",
            blocks=BlockGrid(plan.shape, plan.shape),
            product=MeshInfo(folder),
            needs=(everything(shards),),
        )
        return [surfaces, shards, info]


@dataclass(frozen=True, eq=False, kw_only=True)
class Surfaces(Stage[Plan]):
    """Meshes the cells of each block. Beyond the volume is background, so meshes close there."""

    product: SmallFiles
    labels: OutputStage[Plan]
    layout: Layout

    def masked(self, outside: Flags) -> Flags:
        return ~self.needs[0].affects(self.plan.grid().cells(~self.labels.masked(outside))).ravel()

    @property
    def block_bytes(self) -> int:
        return 2 * math.prod(self.blocks.roi(0).shape) * self.plan.outputs[0].voxel_bytes

    @property
    def working_bytes(self) -> int:
        return math.prod(map(min, self.layout.cell, self.plan.shape)) * _BYTES_PER_CELL_VOXEL

    def open(self, context: StageContext) -> BlockProcessor:
        return _Mesher(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Stage[Plan]):
    """Writes each shard, with the coarser levels of its objects."""

    product: Shards
    surfaces: Surfaces

    @property
    def working_bytes(self) -> int:
        return self.surfaces.working_bytes

    def timeout_seconds(self) -> float:
        return super().timeout_seconds() * (1 + math.prod(self.plan.shape) // _VOXELS_PER_TIMEOUT)

    def describe_block(self, index: int) -> str:
        return f"{self.product.path}/{self.product.folder.files_of(index)[0]}"

    def open(self, context: StageContext) -> BlockProcessor:
        return _Gatherer(self, np.flatnonzero(~self.surfaces.masked(context.outside())).tolist())


@dataclass(frozen=True, eq=False, kw_only=True)
class Describe(Stage[Plan]):
    """Writes the segment properties and `info`."""

    product: MeshInfo

    def describe_block(self, index: int) -> str:
        return self.product.path

    def open(self, context: StageContext) -> BlockProcessor:
        return _Describer(self.product.folder)


class _Mesher(BlockProcessor):
    computes_alone = True

    def __init__(self, stage: Surfaces) -> None:
        self._stage, self._reader, self._outputs = stage, stage.labels.reader, Outputs(stage.plan)

    def read(self, index: int) -> tuple[int, Roi, NDArray[Any]]:
        plan, block = self._stage.plan, self._stage.blocks.roi(index)
        grown = block.grow(1, Coordinate(np.equal(block.end, plan.shape)))
        stored = grown.intersect(Roi((0, 0, 0), plan.shape))
        labels = np.zeros(grown.shape, plan.outputs[0].dtype)
        labels[slices_of(stored, grown)] = self._reader.read(plan.outputs[0], stored)[0]
        return index, block, labels

    def compute(
        self, block: tuple[int, Roi, NDArray[Any]], before_pass: Callable[[int], None]
    ) -> bytes:
        from blockpredict.tasks.segment.meshes import piece_files, surfaces

        (index, roi, labels), layout = block, self._stage.layout
        cell, found = Coordinate(layout.cell), []
        corners = [*itertools.product(*map(range, (0, 0, 0), np.subtract(labels.shape, 1), cell))]
        for number, corner in enumerate(corners, 1):
            before_pass(len(corners) - number)
            within = labels[Roi(corner, cell + 1).to_slices()]
            place = ((roi.begin + Coordinate(corner)) / cell)[::-1]
            found += [(place, *piece) for piece in surfaces.pieces(within, layout.cell)]
        return piece_files.packed(index, found, layout.shards)

    def write(self, index: int, result: bytes) -> Written:
        self._outputs.check_run_id()  # the chunks of a deleted array read as zeros
        return self._stage.product.write(index, result)


class _Gatherer(BlockProcessor):
    computes_alone = True

    def __init__(self, stage: Gather, blocks: list[int]) -> None:
        self._stage, self._blocks = stage, blocks

    def compute(self, block: int, before_pass: Callable[[int], None]) -> dict[int, int]:
        from blockpredict.tasks.segment.meshes.shard_files import write_shard

        folder, pieces = self._stage.product.folder, self._stage.surfaces.product
        scratch, names = Scratch.of(folder.plan, lambda: before_pass(0)), folder.files_of(block)
        with (
            stopping_at_lasting_faults(folder.location),
            tempfile.TemporaryFile(dir=scratch.folder) as shard,
        ):
            sizes = write_shard(shard, block, folder.layout, pieces, self._blocks, scratch)
            return {0: folder.write(names[0], shard), 1: folder.write(names[1], _as_file(sizes))}

    def write(self, index: int, result: dict[int, int]) -> Written:
        return Written(result)


class _Describer(BlockProcessor):
    def __init__(self, folder: MeshFolder) -> None:
        self._folder = folder

    def write(self, index: int, result: int) -> Written:
        files = map(_as_file, [self._properties(), self._info()])
        with stopping_at_lasting_faults(self._folder.location):
            return Written(dict(enumerate(map(self._folder.write, MeshInfo.NAMES, files))))

    def _sizes(self) -> Iterator[list[int]]:
        for shard in range(self._folder.layout.shards):
            yield from json.loads(self._folder.files.read(self._folder.files_of(shard)[1]) or b"")

    def _properties(self) -> dict[str, Any]:
        sizes = largest(self._sizes())
        # The format's widest integer would overflow.
        voxels = {"id": "voxels", "type": "number", "data_type": "float32"}
        return {
            "@type": "neuroglancer_segment_properties",
            "inline": {
                "ids": [str(label) for label, _ in sizes],
                "properties": [{**voxels, "values": [count for _, count in sizes]}],
            },
        }

    def _info(self) -> dict[str, Any]:
        plan = self._folder.plan
        corner = [convert(at, plan.units, "nm") for at in corner_of(plan, plan.outputs[0])[::-1]]
        scale = np.eye(3) * convert(min(plan.voxel_size), plan.units, "nm")
        return {
            "@type": "neuroglancer_multilod_draco",
            "vertex_quantization_bits": QUANTIZATION_BITS,
            "transform": np.column_stack([scale, corner]).ravel().tolist(),
            "lod_scale_multiplier": 1,
            "segment_properties": PROPERTIES,
            "sharding": {
                "@type": "neuroglancer_uint64_sharded_v1",
                "hash": "murmurhash3_x86_128",
                "preshift_bits": 0,
                "minishard_bits": MINISHARD_BITS,
                "shard_bits": self._folder.layout.shard_bits,
                "minishard_index_encoding": "raw",
                "data_encoding": "raw",
            },
        }


def _as_file(content: object) -> io.BytesIO:
    return io.BytesIO(json.dumps(content).encode())
