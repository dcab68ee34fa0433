"""The rows of the table, and the command behind each."""

import dataclasses
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contestants.assignment import Assignment
from benchmarks.environments import peer_python
from benchmarks.jobs import Job, Shape
from benchmarks.materials import Materials

PEERS = {"volara": "volara_predict", "gunpowder": "gunpowder_scan", "dask": "dask_overlap"}
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class Tiling:
    """A tile shape, and how many tiles are computed at once."""

    tile: Shape  # of the output
    parallel: int = 1  # tiles in flight; only dask can have several


@dataclass(frozen=True)
class Script:
    """A row of the table that runs the bare loop or a peer."""

    name: str
    variant: str
    tiling: Tiling

    def command(self, materials: Materials, output: Path) -> list[str]:
        job = materials.job
        assignment = Assignment(
            volume=str(materials.volume),
            output=str(output),
            weights=str(materials.weights),
            pickled_net=str(materials.pickled_net),
            net_args=job.net_args,
            device=job.device,
            context=list(job.context),
            tile=list(self.tiling.tile),
            parallel=self.tiling.parallel,
        )
        return [self._python, "-m", self._module, json.dumps(dataclasses.asdict(assignment))]

    def warm_up(self) -> list[str]:
        return [self._python, "-c", f"import {self._module}"]

    @property
    def _python(self) -> str:
        return str(peer_python(self.name)) if self.name in PEERS else sys.executable

    @property
    def _module(self) -> str:
        return f"benchmarks.contestants.{PEERS.get(self.name, 'bare_loop')}"


@dataclass(frozen=True)
class Blockpredict:
    """A row of the table that runs `blockpredict run` in one precision."""

    variant: str  # the precision
    name: str = "blockpredict"
    tiling: None = None

    def command(self, materials: Materials, output: Path) -> list[str]:
        precision = self.variant
        if precision == "float32" and materials.job.device == "cuda":
            precision = "tf32"  # which is what float32 means to the bare loop there
        config = output.parent.with_name("config.yaml")
        return [
            _executable(),
            "run",
            str(materials.write_config(config, output, precision=precision)),
        ]

    def warm_up(self) -> list[str]:
        return [_executable(), "--help"]


Entry = Script | Blockpredict


def bare_loop(job: Job) -> Script:
    return Script("bare loop", "float32", Tiling(job.usual_tile))


def _executable() -> str:
    return str(Path(sys.executable).with_name("blockpredict"))
