import pytest
import torch

from blockpredict.config import WorkersConfig
from blockpredict.errors import ConfigError
from blockpredict.machine.devices import Slot, choose_device, planned_device, take_device


@pytest.fixture(params=["old driver", "old GPU"])
def unusable_gpu(request, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param == "old GPU")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1))


@pytest.mark.usefixtures("unusable_gpu")
def test_a_local_run_takes_the_cpu_and_says_so(job):
    job.settings["workers"]["device"] = "auto"
    job.settings["model"] = {"factory": "torch.nn:ReLU"}
    assert choose_device("auto") == "cpu"
    assert "The CPU is used instead" in " ".join(job.cli("plan").out.split())


@pytest.mark.usefixtures("unusable_gpu")
def test_a_cluster_job_that_asked_for_a_gpu_fails():
    with pytest.raises(ConfigError, match="can't use this machine's GPU"):
        take_device(Slot(planned_device(WorkersConfig(launcher="slurm")), threads=1))
