"""Which devices there are, and how much of each a worker may use."""

import os
from pathlib import Path

import psutil

from blockpredict.config import WorkersConfig
from blockpredict.config.quantities import format_amount, parse_memory
from blockpredict.errors import ConfigError
from blockpredict.plans.cost import Cost

# For what convolutions need besides their input and output.
_WORKSPACE_FACTOR = 1.6
# What each lane pins for copies to and from a GPU. torch would round it up to a power of two.
PINNED_PIECE_BYTES = 2**25
_LANES = range(3, 7)
_LANE_BYTES = 1e9


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name each."""
    import torch  # takes seconds, and `status` has no need of it

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def local_device(setting: str) -> str:
    import torch

    if setting != "auto":
        return setting
    return "cuda" if visible_gpus() else "mps" if torch.backends.mps.is_available() else "cpu"


def planned_device(workers: WorkersConfig) -> str:
    if workers.on_cluster and workers.device == "auto":
        return "cuda" if workers.gpus else "cpu"
    return local_device(workers.device)


def check_device(device: str) -> None:
    import torch

    missing = {"cuda": not visible_gpus(), "mps": not torch.backends.mps.is_available()}
    if missing.get(device):
        raise ConfigError(
            f"workers.device is {device}, but torch {torch.__version__} sees no such GPU here. "
            "Check the driver and the torch build, or set workers.device to cpu."
        )


def job_count(workers: WorkersConfig) -> int:
    if workers.count is None and workers.launcher == "local" and planned_device(workers) == "cuda":
        return max(1, len(visible_gpus()))
    return workers.count or 1


def workers_per_job(workers: WorkersConfig) -> int:
    return max(1, workers.gpus) if workers.on_cluster else 1


def worker_count(workers: WorkersConfig) -> int:
    return job_count(workers) * workers_per_job(workers)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lane_count(block_bytes: int) -> int:
    """How many blocks of this size, with their input, a worker holds at most."""
    return min(max(int(_LANE_BYTES / block_bytes), _LANES[0]), _LANES[-1])


def memory_warning(workers: WorkersConfig, block_bytes: int) -> str | None:
    """Say so if a job's blocks and pinned buffers can outgrow `workers.memory`."""
    if not (workers.on_cluster and workers.memory):
        return None
    # torch also keeps the buffers of smaller copies, which add up to less than one more piece.
    pinned = 2 * PINNED_PIECE_BYTES if planned_device(workers) == "cuda" else 0
    needed = workers_per_job(workers) * lane_count(block_bytes) * (block_bytes + pinned)
    if needed <= parse_memory(workers.memory) * 2**20:
        return None
    held = "blocks and pinned memory" if pinned else "blocks"
    return (
        f"A job can hold {format_amount(needed, 'B')} of {held}, besides torch and the model, "
        f"but workers.memory is {workers.memory}. Raise it, or lower blocks.shape."
    )


def cpu_tile_bytes(workers: WorkersConfig, sharers: int) -> float:
    """Half of this worker's share of memory: its blocks and the interpreter need the rest."""
    limits = [psutil.virtual_memory().available, *_cgroup_limits()]
    if workers.on_cluster and workers.memory:
        limits.append(parse_memory(workers.memory) * 2**20)
    return min(limits) / sharers / 2


def gpu_tile_bytes(free: float, beside_tiles: int) -> float:
    """A fifth is for cuDNN's workspace and for gaps."""
    return max(0, 0.8 * free - beside_tiles)


def _cgroup_limits() -> list[int]:
    """A job or a container is killed at these, however much the machine has."""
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
