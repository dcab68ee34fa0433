"""The rows of the table, and the command behind each."""

import dataclasses
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contestants.assignment import Assignment
from benchmarks.environments import RELEASE, REQUIREMENTS, ROOT, peer_python, release_python
from benchmarks.jobs import Job, Shape
from benchmarks.materials import Materials

# As they come, by the script of their loop.
PEERS = {
    "volara": "volara_predict",
    "gunpowder": "gunpowder_scan",
    "dask": "dask_overlap",
    "monai": "monai_window",
}
# An executor and a precision, in dask's loop for a valid net and in MONAI's for a padded one.
TUNED = {
    "torch": ("torch", "float32"),
    "torch-bfloat16": ("torch", "bfloat16"),
    "openvino": ("openvino", "float32"),
    "openvino-bfloat16": ("openvino", "bfloat16"),
}
# The `model` keys of each of blockpredict's rows.
SETTINGS: dict[str, dict[str, object]] = {
    "default": {},
    "tiles": {"sweep": False},
    "float32": {"precision": "float32"},
    "bfloat16": {"precision": "bfloat16"},
    "float16": {"precision": "float16"},
    "float16-tiles": {"precision": "float16", "sweep": False},
    "int8": {"precision": "int8"},
    "fixed": {"statistics": "fixed", "overlap": None},
}
# What blockpredict does for itself: keep freed memory, and take it in huge pages.
_WARM_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**62),
    "MALLOC_ARENA_MAX": "1",
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # for what torch does not allocate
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
    loop: str
    executor: str = "stock"
    precision: str = "float32"

    @classmethod
    def of(cls, job: Job, name: str, variant: str, tiling: Tiling) -> "Script":
        if name not in TUNED:
            return cls(name, variant, tiling, name)
        loop = "dask" if any(job.context) else "monai"
        return cls(name, f"in {loop}, {variant}", tiling, loop, *TUNED[name])

    def is_exact(self, job: Job) -> bool:
        """Whether it must give blockpredict's default output. Other windows lack context."""
        has_context = self.loop != "monai" or self.tiling.tile == (job.window or job.shape)
        return has_context and self.precision == "float32"

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": str(ROOT)} | (_WARM_ALLOCATOR if self.name in TUNED else {})

    def command(self, materials: Materials, output: Path, script: str | None = None) -> list[str]:
        job = materials.job
        assignment = Assignment(
            volume=str(materials.volume),
            output=str(output),
            weights=str(materials.weights),
            pickled_net=str(materials.pickled_net),
            onnx_net=str(materials.onnx_net) if self.executor == "openvino" else None,
            net=job.net,
            net_args=job.net_args,
            device=job.device,
            executor=self.executor,
            precision=self.precision,
            context=list(job.context),
            tile=list(map(min, self.tiling.tile, job.shape)),
            parallel=self.tiling.parallel,
            overlap=job.overlap,
        )
        module = f"benchmarks.contestants.{script or self._script}"
        return [self._python, "-m", module, json.dumps(dataclasses.asdict(assignment))]

    def warm_up(self) -> list[str]:
        executor = "openvino" if self.executor == "openvino" else "torch"
        modules = f"{self._script}, {executor}_executor"
        return [self._python, "-c", f"from benchmarks.contestants import {modules}"]

    @property
    def _python(self) -> str:
        return str(peer_python(self.loop)) if self.loop in REQUIREMENTS else sys.executable

    @property
    def _script(self) -> str:
        return PEERS.get(self.loop, "bare_loop")


@dataclass(frozen=True)
class Blockpredict:
    """A row of the table that runs `blockpredict run`, of this checkout or of the release."""

    variant: str  # a key of SETTINGS
    name: str = "blockpredict"
    tiling: None = None

    @property
    def precision(self) -> str:
        return str(SETTINGS[self.variant].get("precision", "float32"))

    def is_exact(self, job: Job) -> bool:
        return self.precision == "float32" and self.variant != "fixed"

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
