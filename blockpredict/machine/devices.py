"""Which devices there are, and how much of each a worker may use."""

import math
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil

from blockpredict.config import WorkersConfig
from blockpredict.config.quantities import format_amount, parse_memory
from blockpredict.errors import ConfigError
from blockpredict.geometry.cost import Cost

# For what convolutions need besides their input and output.
_WORKSPACE_FACTOR = 1.6
# What each I/O thread pins for copies to and from a GPU. torch would round it up to a power of two.
PINNED_PIECE_BYTES = 2**25
_IO_THREADS = range(3, 7)
_HELD_BYTES = 1e9
_MOST_SUM_BYTES = 4e9


@dataclass(frozen=True)
class Slot:
    """A worker's place on its machine."""

    device: str  # as `workers.device` has it
    index: int = 0  # among `count` workers that share the machine's GPUs
    count: int = 1
    threads: int | None = None  # None in the caller's process, whose settings are left alone


def visible_gpus() -> list[str]:
    """Return the GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    import torch  # takes seconds, and `status` has no need of it

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def gpu_fault() -> str | None:
    """Return why torch can't use the GPUs that the driver lists, if it can't."""
    import torch

    if not (count := len(visible_gpus())):
        return None
    subject = f"torch {torch.__version__} can't use this machine's GPU"
    # The count comes from the driver's own library, and holds even if CUDA can't start.
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return f"{subject}: its driver may be too old for CUDA {torch.version.cuda}"
        built_for = torch.cuda.get_arch_list() if torch.version.cuda else []
        oldest = min(map(int, re.findall(r"_(\d+)", " ".join(built_for))), default=0)
        if oldest and all(
            torch.cuda.get_device_capability(i) < divmod(oldest, 10) for i in range(count)
        ):
            return f"{subject}: it has kernels only from compute capability {oldest / 10}"
    return None


def device_notes(workers: WorkersConfig) -> list[str]:
    """Say so if `auto` means the CPU although this machine has a GPU."""
    fault = workers.device == "auto" and not workers.on_cluster and gpu_fault()
    return [f"{fault}. The CPU is used instead, which is slower."] if fault else []


def choose_device(setting: str) -> str:
    """Return the kind of device that `workers.device` means here. Refuses a GPU that is absent."""
    if setting == "cpu":
        return setting
    import torch

    if (fault := gpu_fault()) and setting == "cuda":
        raise ConfigError(
            f"{fault}. Install a torch build that suits it, or set workers.device to cpu."
        )
    has_cuda = bool(visible_gpus()) and not fault
    present = {"cuda": has_cuda, "mps": torch.backends.mps.is_available(), "cpu": True}
    if setting == "auto":
        return next(kind for kind, is_here in present.items() if is_here)
    if not present[setting]:
        raise ConfigError(
            f"workers.device is {setting}, but torch {torch.__version__} sees no such GPU here. "
            "Check the driver and the torch build, or set workers.device to cpu."
        )
    return setting


def device_here(workers: WorkersConfig) -> str:
    """Choose a device for this process. A login node may lack the one that the workers use."""
    if workers.launcher != "local" and workers.device != "cpu":
        return choose_device("auto")
    return choose_device(workers.device)


def take_device(slot: Slot) -> tuple[str, int]:
    """Make a slot's device the current one. Return it, and how many workers share it."""
    kind = choose_device(slot.device)
    if kind != "cuda" or slot.threads is None:
        return kind, slot.count
    import torch

    gpus = torch.cuda.device_count()
    torch.cuda.set_device(slot.index % gpus)
    return f"cuda:{slot.index % gpus}", math.ceil(slot.count / gpus)


def planned_device(workers: WorkersConfig) -> str:
    """Return the kind of device that the workers will have, which this host may lack."""
    if workers.device != "auto":
        return workers.device
    return ("cuda" if workers.gpus else "cpu") if workers.on_cluster else choose_device("auto")


def check_int8_device(kind: str) -> None:
    """Refuse `precision: int8` on a GPU."""
    if kind != "cpu":
        raise ConfigError(
            f"model.precision is int8, which only a CPU computes, but the device is {kind}. "
            "Set workers.device to cpu, or model.precision to float16."
        )


def job_count(workers: WorkersConfig) -> int:
    """The number of cluster jobs, or of local processes."""
    if workers.count is None and workers.on_this_host and planned_device(workers) == "cuda":
        return max(1, len(visible_gpus()))
    return workers.count or 1


def workers_per_job(workers: WorkersConfig) -> int:
    return max(1, workers.gpus) if workers.on_cluster else 1


def worker_count(workers: WorkersConfig) -> int:
    return job_count(workers) * workers_per_job(workers)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def io_thread_count(block_bytes: int) -> int:
    """How many blocks of this size, with their input, a worker holds at most."""
    return min(max(int(_HELD_BYTES / block_bytes), _IO_THREADS[0]), _IO_THREADS[-1])


def memory_warning(workers: WorkersConfig, block_bytes: int, working_bytes: int) -> str | None:
    """Say so if a job's blocks and pinned buffers can outgrow `workers.memory`."""
    if not (workers.on_cluster and workers.memory):
        return None
    # torch also keeps the buffers of smaller copies, which add up to less than one more piece.
    pinned = 2 * PINNED_PIECE_BYTES if planned_device(workers) == "cuda" else 0
    each = io_thread_count(block_bytes) * (block_bytes + pinned) + working_bytes
    needed = workers_per_job(workers) * each
    if needed <= parse_memory(workers.memory) * 2**20:
        return None
    held = "blocks and pinned memory" if pinned else "blocks"
    return (
        f"A job can hold {format_amount(needed, 'B')} of {held}, besides torch and the model, "
        f"but workers.memory is {workers.memory}. Raise it, or lower blocks.shape."
    )


def cpu_tile_bytes(workers: WorkersConfig, sharers: int) -> float:
    """Return the memory for tiles: half of a worker's share, as its blocks need the rest."""
    limits = [psutil.virtual_memory().available, *_cgroup_limits()]
    if workers.on_cluster and workers.memory:
        limits.append(parse_memory(workers.memory) * 2**20)
    return min(limits) / sharers / 2


def sum_bytes_for(workers: WorkersConfig) -> float:
    """Return the memory for float32 sums. A CPU's are within a third of a worker's share of RAM."""
    if planned_device(workers) != "cpu" or (workers.on_cluster and not workers.memory):
        return _MOST_SUM_BYTES
    if workers.on_cluster and workers.memory:
        return min(_MOST_SUM_BYTES, parse_memory(workers.memory) * 2**20 / 3)
    total = min([psutil.virtual_memory().total, *_cgroup_limits()])
    return min(_MOST_SUM_BYTES, total / worker_count(workers) / 3)


def gpu_tile_bytes(free: float, beside_tiles: int) -> float:
    """Return the memory for tiles, leaving a fifth for cuDNN's workspace and for gaps."""
    return max(0, 0.8 * free - beside_tiles)


def _cgroup_limits() -> list[int]:
    """Return the memory limits at which a cluster job or a container is killed."""
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        for folder in (Path(group), *Path(group).parents) if name else ():
            files.append(Path(f"/sys/fs/cgroup/{controllers}{folder}/{name}"))
    values = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(value) for value in values if value.isdecimal()]


def most_tile_voxels(cost: Cost, precision: str, memory: float) -> int:
    """The largest footprint that fits."""
    value_bytes = 2 if precision.endswith("16") else 4
    return int(memory / (cost.values_per_voxel * value_bytes * _WORKSPACE_FACTOR))
