"""What happens before the first pass happens once."""

import os

import pytest
import torch

from blockpredict.config.loading import load_config
from blockpredict.engine import network
from blockpredict.jobs import planner
from blockpredict.models import loaders
from blockpredict.tasks.predict import model_fit
from blockpredict.tasks.task import sources_of
from tests import nets

NOTING_FACTORY = """
import os, pathlib, time
from tests import nets

def build(folder):
    folder = pathlib.Path(folder)
    with (folder / f"{os.getpid()}.builds").open("a") as file:
        file.write("x")
    deadline = time.monotonic() + 120
    while len(list(folder.glob("*.builds"))) < 2:
        assert time.monotonic() < deadline, "no other process is loading the model"
        time.sleep(0.05)
    return nets.unet()
"""


def test_a_local_worker_loads_the_model_once_while_the_scheduler_plans(job):
    (job.folder / "noting.py").write_text(NOTING_FACTORY)
    torch.save(nets.unet().state_dict(), job.folder / "weights.pt")
    job.settings["model"] = {
        "factory": "noting.py:build",
        "args": {"folder": str(job.folder)},
        "weights": "weights.pt",
    }
    job.run(serial=False)
    job.assert_exact()
    builds = {int(file.stem): file.read_text() for file in job.folder.glob("*.builds")}
    assert list(builds.values()) == ["x", "x"] and os.getpid() in builds


def test_a_model_that_was_loaded_ahead_serves_no_other_config(job):
    config = load_config(job.config).model
    loaders.load_ahead(config.model_copy(update={"factory": "torch.nn:Identity"}))
    assert type(loaders.load_model(config).members[0]).__name__ != "Identity"


def test_a_run_probes_once_and_a_resume_never(job, monkeypatch):
    probes, survey = [], model_fit.survey_model
    monkeypatch.setattr(model_fit, "survey_model", lambda *a: probes.append(a) or survey(*a))
    job.run()
    config = load_config(job.config)
    assert planner.Planner(sources_of(config)).decide().changes
    assert len(probes) == 1


@pytest.mark.parametrize("rejects_channels_last", [False, True])
def test_a_costly_model_has_no_warm_up_on_a_cpu(job, monkeypatch, rejects_channels_last):
    layouts, forward = [], torch.nn.Conv3d.forward

    def watched(self, x):
        if not x.is_meta and x.shape[1] > 1:
            assert x.is_contiguous() or not rejects_channels_last
            layouts.append(x.is_contiguous())
        return forward(self, x)

    job.settings["model"]["sweep"] = False
    with monkeypatch.context() as patch:
        patch.setattr(network, "_MOST_WARM_UP_FLOPS", 0)
        patch.setattr(network.Network, "noise", lambda *_: pytest.fail("a pass on noise"))
        patch.setattr(torch.nn.Conv3d, "forward", watched)
        job.run()
    assert all(layouts) == rejects_channels_last
    job.assert_exact()
