"""The worker's check of a plan that says `exact`."""

import pytest
import torch

import blockpredict
from blockpredict.engine.agreement import disagreement, tolerance
from tests.jobs import noise
from tests.models.cases import from_zoo


@pytest.mark.parametrize("block", [[2, 16, 16], [1, 14, 22], [2, 30, 40]])
@pytest.mark.parametrize("name", ["hidden mean", "hidden reach", "hidden step", "hidden chance"])
def test_a_plan_that_is_wrongly_exact_stops_before_a_block_is_stored(job, name, block):
    job.set_raw(noise((2, 30, 40)))
    job.settings |= {"model": from_zoo(name), "blocks": {"shape": block}}
    assert blockpredict.plan(job.config).exact
    reply = job.cli("run", "--serial")
    assert reply.code == 1
    assert "two overlapping tiles disagree" in " ".join(reply.text.split())
    assert job.status()["done"] == 0


def test_blank_blocks_do_not_use_up_the_check(job):
    raw = noise((4, 30, 40))
    raw[:2] = 0
    job.set_raw(raw)
    job.settings |= {"model": from_zoo("hidden step"), "blocks": {"shape": [1, 16, 16]}}
    assert "disagree" in job.cli("run", "--serial").text


def test_the_advice_lets_the_run_finish(job):
    job.settings["model"] = from_zoo("hidden mean")
    assert job.cli("run", "--serial").code == 1
    job.settings["model"] |= {"input_shape": [24, 24], "overlap": 0.25}
    assert job.cli("run", "--serial", "--overwrite").code == 0


@pytest.mark.parametrize(
    "activation",
    [lambda x: x, lambda x: (x - 12).sigmoid(), lambda x: (x > 0).float()],
    ids=["logits", "small probabilities", "labels"],
)
@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.12), ("tf32", 0.015)])
def test_rounding_errors_pass_the_check(activation, precision, error):
    generator = torch.Generator().manual_seed(0)
    logits, rounding = torch.randn(2, 3, 8, 8, 8, generator=generator)
    first, second = activation(2 * logits), activation(2 * logits + error * rounding)
    assert not torch.equal(first, second)
    assert disagreement(first, second, tolerance(precision, "cuda")) is None
