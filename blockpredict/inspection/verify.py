"""Checking stored blocks against the model, and against their recorded checksums."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.devices import local_device, usable_cores
from blockpredict.errors import RefusedError, ResumeError, describe
from blockpredict.outputs.arrays import Outputs, checksum
from blockpredict.outputs.lifecycle import set_complete
from blockpredict.plan_file import OutputPlan
from blockpredict.planning.planner import Planner
from blockpredict.planning.stored import Stored
from blockpredict.scheduling.checksums import Checksums
from blockpredict.scheduling.marks import Marks
from blockpredict.scheduling.run_folder import RunFolder
from blockpredict.sources import Sources

_READ_BYTES = 4e9
Blocks = list[NDArray[Any]]


@dataclass(frozen=True)
class Finding:
    level: int
    index: int
    damage: str | None


class Verifier:
    def __init__(self, config: Config, sources: Sources) -> None:
        plan = Stored.read(config).own_plan(config)
        if plan is None:
            raise RefusedError(
                f"{config.run_folder} has no run that wrote {config.output[0].path}, so there is "
                "nothing to verify. Check output.path and run_dir."
            )
        self.plan, self._config, self._sources = plan, config, sources
        folder = RunFolder(config.run_folder)
        self.marks, self._checksums = Marks(folder, plan), Checksums(folder, plan)
        try:
            self._outputs = Outputs(plan)
        except ValueError as error:
            raise ResumeError(
                f"An array of the output can't be opened: {describe(error)}\n`run` makes it anew."
            ) from error

    def against_checksums(self) -> Iterator[Finding]:
        """Every done block of every level."""
        threads = int(min(max(_READ_BYTES / self.plan.block_bytes, 1), 2 * usable_cores()))
        for level in self.marks.levels:
            indices = iter(np.flatnonzero(self.marks.done(level)).tolist())
            recorded = self._checksums.read(level)

            def check(index: int, level: int = level, recorded: Any = recorded) -> Finding:
                def damage(stored: Blocks) -> str | None:
                    if not recorded.of(index):
                        return "it has no recorded checksum"
                    intact = checksum(stored) in recorded.of(index)
                    return None if intact else "a chunk was deleted or altered since it was written"

                return self._examine(level, index, damage)

            with ThreadPoolExecutor(threads) as pool:
                while batch := list(itertools.islice(indices, 8 * threads)):
                    yield from pool.map(check, batch)

    def against_model(self, count: int) -> Iterator[Finding]:
        """A random sample of done blocks, and one of each lower level."""
        from blockpredict.engine.agreement import tolerance  # torch takes seconds to import
        from blockpredict.engine.placement import place_predictor
        from blockpredict.engine.process import computing

        Planner(self._config, self._sources).refuse_changes(self.plan)
        plan, device = self.plan, local_device(self._config.workers.device)
        precision = plan.config.model.precision
        relative = max(tolerance(precision, used) for used in {device, *self._checksums.devices()})
        generator = np.random.default_rng()
        with computing(precision):
            predictor = place_predictor(plan, self._sources, device)
            for level in self.marks.levels:
                done = np.flatnonzero(self.marks.done(level))
                for index in generator.permutation(done)[: 1 if level else count].tolist():
                    roi = plan.grid(level).roi(index)
                    try:
                        if level:
                            expected = self._outputs.downsample(level, roi)
                        else:
                            expected = _in_other_tiles(predictor.predict, roi)
                    except Exception as error:
                        if level:
                            continue  # the level below is unreadable, which is its own damage
                        raise RefusedError(
                            f"{plan.describe_block(0, index)} fails: {describe(error)}"
                        ) from error
                    outputs = plan.outputs_at(level)
                    yield self._examine(level, index, _comparison(expected, outputs, relative))

    def repair(self, findings: list[Finding]) -> None:
        """The caller holds the locks."""
        for output in self.plan.outputs:
            set_complete(output, False)
        for level in self.marks.levels:
            flags = np.zeros(len(self.plan.grid(level)), bool)
            flags[[finding.index for finding in findings if finding.level == level]] = True
            self.marks.clear(level, flags)

    def _examine(self, level: int, index: int, damage: Callable[[Blocks], str | None]) -> Finding:
        roi = self.plan.grid(level).roi(index)
        try:
            stored = [array.read(roi) for array in self._outputs.levels[level]]
        except (ValueError, OSError) as error:
            return Finding(level, index, f"it can't be read: {describe(error)}")
        return Finding(level, index, damage(stored))


def _in_other_tiles(predict: Callable[[Roi], Blocks], roi: Roi) -> Blocks:
    """As two unequal parts, which no worker would choose."""
    axis = int(np.argmax(roi.shape))
    front = Roi(roi.offset, [n * 2 // 5 if i == axis else n for i, n in enumerate(roi.shape)])
    if front.empty:
        return predict(roi)
    shift = [n if i == axis else 0 for i, n in enumerate(front.shape)]
    parts = predict(front), predict((roi + Coordinate(shift)).intersect(roi))
    return [np.concatenate(pair, axis + 1) for pair in zip(*parts, strict=True)]


def _comparison(
    expected: Blocks, outputs: list[OutputPlan], relative: float
) -> Callable[[Blocks], str | None]:
    def damage(stored: Blocks) -> str | None:
        found = (_difference(*row, relative) for row in zip(stored, expected, outputs, strict=True))
        return next(filter(None, found), None)

    return damage


def _difference(
    stored: NDArray[Any], expected: NDArray[Any], output: OutputPlan, relative: float
) -> str | None:
    if output.argmax:  # rounding may flip a voxel at which two classes tie
        share = float(np.mean(stored != expected))
        wrong = share > relative + 1 / stored.size
        return f"{output.path} has another class in {share:.1%} of its voxels" if wrong else None
    largest = max(abs(float(expected.min())), abs(float(expected.max())))
    if output.range:
        allowed = 1 + relative * max(largest, np.iinfo(output.dtype).max)
    else:
        allowed = (relative + float(np.finfo(output.dtype).eps)) * largest + 1e-7
    worst = float(np.abs(np.subtract(stored, expected, dtype=np.float32)).max())
    if worst <= allowed:
        return None
    return f"{output.path} is off by {worst:.3g}, where rounding explains {allowed:.2g}"
