import numpy as np
import pytest
import torch

from blockpredict.config.loading import load_config
from blockpredict.jobs.drafts import Drafts
from blockpredict.tasks.predict import tune
from blockpredict.tasks.predict.other_statistics import Difference
from blockpredict.tasks.predict.tune import Trial, Tuner
from blockpredict.tasks.task import sources_of
from tests.jobs import files_in, noise
from tests.tools.models import model


@pytest.fixture(autouse=True)
def brief_trials(monkeypatch):
    monkeypatch.setattr(tune, "_LEAST_SECONDS", 0.03)
    monkeypatch.setattr(tune, "_HOPELESS", np.inf)
    # It would hold for the rest of the suite.
    monkeypatch.setattr("blockpredict.cli.commands.set_up_for_tiles", lambda: None)


def test_errors_cost_and_disk_space(job):
    job.settings["output"] |= {"compression": "none", "dtype": "uint16"}
    sources = sources_of(load_config(job.config))
    tuner = Tuner(Drafts(sources).for_new_run(), sources, np.zeros(12, bool))
    full, half, brain, *_ = tuner.trials(with_compile=False)
    assert [t.precision for t in (full, brain, half)] == ["float32", "bfloat16", "float16"]
    assert full.error.largest == 0 < half.error.mean < brain.error.mean < brain.error.largest < 0.1
    assert full.error.labels == 0 < brain.error.labels < 0.02
    assert min(full.voxels_per_second, full.peak_bytes) > 0
    assert tuner.stored_bytes == job.raw.size * 2 * 2

    quick = Trial("bfloat16", False, voxels_per_second=job.raw.size)
    slow = Trial("float32", False, voxels_per_second=job.raw.size / 10)
    compiled = Trial("float32", True, voxels_per_second=job.raw.size, set_up_seconds=60)
    wrong = Trial("float16", False, voxels_per_second=1e12, error=Difference(mean=0.5))
    assert tuner.seconds_for(compiled) == 61
    assert tuner.best([quick, slow, compiled, wrong], exact=True) is slow
    assert tuner.best([quick, slow, compiled, wrong], exact=False) is quick
    for share, chosen in [(0.95, "float16"), (0.5, "bfloat16")]:
        finer = Trial("float16", False, voxels_per_second=share * job.raw.size)
        assert tuner.best([quick, slow, finer], exact=False).precision == chosen


def test_where_compile_cannot_work_it_says_why_and_goes_on(job, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Python 9 is not supported")

    monkeypatch.setattr(torch, "compile", refuse)
    job.settings |= {"model": model("linear"), "workers": {"launcher": "slurm"}}
    assert job.config
    before = files_in(job.folder)
    reply = job.cli("tune")
    assert reply.code == 0
    assert reply.out.count("failed; see below") == 3
    assert reply.out.count("Python 9 is not supported") == 1
    assert "C++ compiler" in reply.out
    assert "device-hours" in reply.out
    assert "model:\n  precision: float32\n  compile: false" in reply.out
    assert ("The workers will use cuda" in reply.out) != torch.cuda.is_available()
    assert files_in(job.folder) == before


def test_a_few_windows_stand_for_a_block_of_them(job):
    job.set_raw(noise((24, 96, 96)))
    job.settings["model"] = {
        "factory": "tests.engine.runners.test_windows:Contrast",
        "input_shape": [16, 16, 16],
        "overlap": 0.5,
    }
    job.settings["blocks"] = {}
    sources = sources_of(load_config(job.config))
    tuner = Tuner(Drafts(sources).for_new_run(), sources, np.zeros(1, bool))
    next(tuner.trials(with_compile=False))
    assert tuple(tuner._roi.shape) == (16, 16, 16)
    assert tuner._timed_voxels() == pytest.approx(job.raw.size * (2 * 3 * 3) / (2 * 11 * 11))
