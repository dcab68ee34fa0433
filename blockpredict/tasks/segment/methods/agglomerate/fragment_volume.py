"""`output.fragments`: the fragments of an agglomeration, as a second volume of labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import AfterValidator

from blockpredict import tables
from blockpredict.config.fields import Location
from blockpredict.errors import OutputError
from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.arrays import Outputs
from blockpredict.outputs.existing import container_groups
from blockpredict.outputs.lifecycle import set_complete
from blockpredict.outputs.store import store_of
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.stages.extra import Extra
from blockpredict.stages.output_stage import Arrays
from blockpredict.stages.product import Obstacle, Product
from blockpredict.stages.stage import (
    BlockProcessor,
    Stage,
    StageContext,
    Written,
    same_blocks,
    whole_volume,
)
from blockpredict.tasks.segment.methods.agglomerate.graph import (
    fragment_numbers,
    require_agglomerate,
)
from blockpredict.tasks.segment.stages import Merge

_ID_SUFFIX = "-fragments"  # to the id of the job's run


def _zarr_path(path: str) -> str:
    if tables.output_format(path) != "zarr" or ".zarr" not in path.lower():
        raise ValueError("must be a zarr array, such as out.zarr/fragments")
    return path


class FragmentVolume(Extra):
    """For `agglomerate`: a zarr array of the fragments that `graph` joins, before any merge.

    They are uint64, numbered like objects, and have the output's chunks. `min_size` and `fill`
    don't apply to them.
    """

    Setting = Annotated[Location, AfterValidator(_zarr_path)]
    task, purpose = "segment", "holds fragments"

    def check(self, setting: str, plan: Plan) -> None:
        require_agglomerate("fragments", plan)

    def stages(self, setting: str, earlier: Mapping[str, Stage[Plan]]) -> list[Stage[Plan]]:
        self.check(setting, earlier["s0"].plan)
        numbers = fragment_numbers(earlier)
        stage = WriteFragments(
            plan=numbers.plan,
            # By its path, since an array at an earlier one has missed the edits since.
            name=f"fragments-{xxhash.xxh32_hexdigest(setting.encode(errors='replace'))}",
            title="Fragments",
            blocks=numbers.plan.blocks(),
            product=FragmentArray(setting, numbers.plan),
            needs=(whole_volume(numbers), same_blocks(numbers.cut)),
            numbers=numbers,
        )
        return [stage] if numbers.name in earlier else [numbers, stage]

    def complete(self, setting: str, plan: Plan) -> None:
        set_complete(FragmentArray(setting, plan).output, True)


class FragmentArray(Product):
    """The array. It is stored as the one output of a plan that is otherwise the job's."""

    has_checksums = True

    def __init__(self, path: str, job: Plan) -> None:
        self._path, self._job = path, job

    @property
    def path(self) -> str:
        return self._path

    @cached_property
    def output(self) -> OutputPlan:
        (labels,) = self._job.outputs
        groups = filter(None, container_groups(self.path).values())
        usual = 3 if labels.shard else labels.zarr_format
        zarr_format = next((group["zarr_format"] for group in groups), usual)
        own = {"path": self.path, "blocks_path": self.path, "format": "zarr", "has_blocks": True}
        own |= {"dtype": "uint64", "layout": "array", "levels": 1, "zarr_format": zarr_format}
        return labels.model_copy(update=own | {"shard": labels.shard and zarr_format == 3})

    @cached_property
    def plan(self) -> Plan:
        run_id = self._job.run_id + _ID_SUFFIX
        return self._job.model_copy(update={"run_id": run_id, "outputs": (self.output,)})

    @cached_property
    def _arrays(self) -> Arrays:
        return Arrays(self.plan)

    def missing(self, record: BlockRecord, thorough: bool) -> Flags | bool:
        return self._arrays.missing(record, thorough)

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        return self._arrays.read_back(index)

    def obstacle(self) -> Obstacle | None:
        found = store_of(self.output).inspect(self._job.config.run_folder)
        if found.kind == "nothing" or found.run_id == self.plan.run_id:
            return None
        # One with a record and no id was being deleted.
        if found.record and (not found.run_id or found.run_id.endswith(_ID_SUFFIX)):
            return Obstacle(self.path, "holds the fragments of another run", is_output=True)
        raise OutputError(
            f"output.fragments is {self.path}, which holds other data. Choose another."
        )

    def remove_obstacle(self) -> None:
        store_of(self.output).clear()

    def prepare(self) -> None:
        self._arrays.prepare()
        # With the job's config, commands would take it for that job's labels.
        record = (store := store_of(self.output)).record()
        record = {key: value for key, value in record.items() if key != "config"}
        store.write_record(self.output, record | {"complete": False})


@dataclass(frozen=True, eq=False, kw_only=True)
class WriteFragments(Stage[Plan]):
    """Writes each block with the numbers of its fragments."""

    skips_masked = True

    product: FragmentArray
    numbers: Merge

    def open(self, context: StageContext) -> BlockProcessor:
        return _FragmentWriter(self, context.time)


class _FragmentWriter(BlockProcessor):
    def __init__(self, stage: WriteFragments, time: int) -> None:
        self._blocks, self._labels = stage.blocks, stage.numbers.labels(time)
        self._outputs = Outputs(stage.product.plan, 0, time)

    def read(self, index: int) -> NDArray[Any]:
        return self._labels.within(self._blocks.roi(index), np.uint64)

    def write(self, index: int, result: NDArray[Any]) -> Written:
        return Written(self._outputs.write(self._blocks.roi(index), [result[np.newaxis]]))
