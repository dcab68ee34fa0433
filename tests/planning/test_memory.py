"""What a job's blocks and pinned buffers need of `workers.memory`."""

import pytest

import blockpredict


@pytest.mark.parametrize(
    ("gpus", "memory", "warns"), [(0, "1GB", False), (4, "1GB", True), (4, "2GB", False)]
)
def test_pinned_memory_counts_for_each_gpu_of_a_job(job, gpus, memory, warns):
    job.settings["workers"] = {"launcher": "slurm", "gpus": gpus, "memory": memory}
    assert any("workers.memory" in text for text in blockpredict.plan(job.config).warnings) == warns
