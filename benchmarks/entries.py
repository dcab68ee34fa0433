"""The rows of the table, and the command behind each."""

import dataclasses
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contestants.assignment import Assignment
from benchmarks.environments import RELEASE, REQUIREMENTS, ROOT, peer_python, release_python
from benchmarks.jobs import Shape
from benchmarks.materials import Materials

PEERS = {
    "volara": "volara_predict",
    "gunpowder": "gunpowder_scan",
    "dask": "dask_overlap",
    "monai": "monai_window",
}
# The `model` keys of each of blockpredict's rows.
SETTINGS: dict[str, dict[str, object]] = {
    "default": {},
    "tiles": {"sweep": False},
    "float32": {"precision": "float32"},
    "bfloat16": {"precision": "bfloat16"},
    "float16": {"precision": "float16"},
    "float16-tiles": {"precision": "float16", "sweep": False},
}


@dataclass(frozen=True)
class Tiling:
    """A tile shape, and how many tiles are computed at once."""

    tile: Shape  # of the output
    parallel: int = 1  # tiles in flight; only dask and MONAI can have several


@dataclass(frozen=True)
class Script:
    """A row of the table that runs the bare loop or a peer."""

    name: str
    variant: str
    tiling: Tiling

    @property
    def is_exact(self) -> bool:
        return self.name != "monai"  # its windows lack context, and are blended

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": str(ROOT)}

    def command(self, materials: Materials, output: Path) -> list[str]:
        job = materials.job
        assignment = Assignment(
            volume=str(materials.volume),
            output=str(output),
            weights=str(materials.weights),
            pickled_net=str(materials.pickled_net),
            net=job.net,
            net_args=job.net_args,
            device=job.device,
            context=list(job.context),
            tile=list(map(min, self.tiling.tile, job.shape)),
            parallel=self.tiling.parallel,
        )
        return [self._python, "-m", self._module, json.dumps(dataclasses.asdict(assignment))]

    def warm_up(self) -> list[str]:
        return [self._python, "-c", f"import {self._module}"]

    @property
    def _python(self) -> str:
        return str(peer_python(self.name)) if self.name in REQUIREMENTS else sys.executable

    @property
    def _module(self) -> str:
        return f"benchmarks.contestants.{PEERS.get(self.name, 'bare_loop')}"


@dataclass(frozen=True)
class Blockpredict:
    """A row of the table that runs `blockpredict run`, of this checkout or of the release."""

    variant: str  # a key of SETTINGS
    name: str = "blockpredict"
    tiling: None = None

    @property
    def is_exact(self) -> bool:
        return "16" not in self.variant

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": ""}  # this checkout would hide the release

    def command(self, materials: Materials, output: Path) -> list[str]:
        config = output.parent.with_name("config.yaml")
        materials.write_config(config, output, **SETTINGS[self.variant])
        return [self._executable, "run", str(config)]

    def warm_up(self) -> list[str]:
        return [self._python, "-c", "import blockpredict.api, torch"]

    @property
    def _python(self) -> str:
        return str(release_python()) if self.name == RELEASE else sys.executable

    @property
    def _executable(self) -> str:
        return str(Path(self._python).with_name("blockpredict"))


Entry = Script | Blockpredict
