"""`plan`, `status` and `run` on a chain that is run in parts, edited, or partly deleted."""

import json
import shutil

import numpy as np
import pytest
import zarr

from blockpredict.scheduler.job_queue import JobQueue
from tests.jobs import noise, write_volume
from tests.many_jobs.test_chain_mask import box

STEPS = ("a", "b", "c")


@pytest.fixture
def chain(job):
    job.set_raw(noise((4, 24, 24)))
    inputs = [str(job.input), "out.zarr/a", "out.zarr/b"]
    job.settings = {
        "workers": job.settings["workers"],
        "blocks": {"shape": [4, 12, 12]},
        "steps": {
            name: {"model": box(), "input": {"path": path}, "output": f"out.zarr/{name}"}
            for name, path in zip(STEPS, inputs, strict=True)
        },
    }
    return job


def only(step):
    return "--only", f"step={step}"


def codes(job, *options):
    """The exit codes of `plan` and then `run`."""
    return job.cli("plan", *options).code, job.cli("run", "--serial", *options).code


def states(job, *options):
    jobs = json.loads(job.cli("status", "--json", *options).out)["jobs"]
    return ["complete" if j["complete"] else "stale" if j["stale"] else "left" for j in jobs]


def edit(path):
    zarr.open_array(str(path), mode="r+")[1, 2, 3] ^= 128


def assert_equals_a_fresh_run(job):
    assert set(states(job)) == {"complete"}
    names = job.settings["steps"]
    found = {name: job.stored(job.folder / f"out.zarr/{name}") for name in names}
    shutil.rmtree(job.folder / "out.zarr")
    for result in job.run():
        stored = found[result.values["step"]]
        np.testing.assert_allclose(stored, result[0].array[:], rtol=0, atol=1e-6)


def test_a_later_step_is_planned_in_full_before_any_has_run(chain):
    plan, run = chain.cli("plan", *only("c")), chain.cli("run", "--serial", *only("c"))
    assert (plan.code, run.code) == (0, 2)
    assert "--only step=b" in plan.text and "--only step=b" in run.text
    assert not (chain.folder / "out.zarr").exists()
    for step in STEPS:
        assert codes(chain, *only(step)) == (0, 0)
    assert_equals_a_fresh_run(chain)


def test_an_edit_of_the_raw_data_makes_every_step_stale(chain):
    chain.run()
    edit(chain.input)
    assert states(chain) == ["stale"] * 3
    assert (states(chain, *only("c")), codes(chain, *only("c"))) == (["stale"], (2, 2))
    assert codes(chain) == (2, 2)

    assert chain.run(redo="changed", only={"step": "a"})[0].computed == 1
    assert states(chain) == ["complete", "stale", "stale"]
    assert codes(chain, *only("c")) == (2, 2)
    assert chain.cli("plan").code == 0
    assert [result.computed for result in chain.run()] == [0, 1, 1]
    assert_equals_a_fresh_run(chain)


def test_overwriting_one_step_leaves_the_later_ones_stale(chain):
    chain.run()
    chain.settings["steps"]["b"]["model"] = box(side=5)
    assert states(chain) == ["complete", "stale", "stale"]
    assert codes(chain, *only("c"), "--overwrite") == (2, 2)
    assert codes(chain, *only("b"), "--overwrite") == (0, 0)
    assert states(chain) == ["complete", "complete", "stale"]
    assert codes(chain, *only("c")) == (2, 2)
    assert codes(chain, "--overwrite") == (0, 0)
    assert_equals_a_fresh_run(chain)


@pytest.mark.parametrize("gone", ["a", "a/0/0/0/0"])
def test_a_deleted_output_is_made_again_and_nothing_after_it(chain, gone):
    chain.run()
    path = chain.folder / "out.zarr" / gone
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert states(chain, *only("c")) == ["stale"]  # b can't be checked without its input
    assert chain.cli("run", "--serial", *only("c")).code == 2
    assert chain.cli("run", "--serial", *only("b")).code == 2
    assert chain.cli("plan").code == 0
    assert [bool(result.computed) for result in chain.run()] == [True, False, False]
    assert_equals_a_fresh_run(chain)


def test_a_deleted_output_that_comes_out_otherwise_is_followed(chain):
    chain.run()
    shutil.rmtree(chain.folder / "out.zarr/a")
    edit(chain.input)
    assert [result.computed for result in chain.run()] == [4, 1, 1]
    assert_equals_a_fresh_run(chain)


def test_redo_of_a_step_with_an_input_of_its_own(chain):
    other = write_volume(chain.folder / "other.zarr", noise((4, 24, 24), 1))
    chain.settings["steps"]["b"]["input"] = {"path": other, "assume_unchanged": True}
    chain.run()
    edit(other)
    assert chain.run(redo="1:2,2:3,3:4", only={"step": "b"})[0].computed == 1
    chain.run()
    assert_equals_a_fresh_run(chain)


@pytest.mark.parametrize("redo", ["1:2,2:3,3:4", "changed"])
def test_redo_outlives_a_stop_before_a_later_step(chain, monkeypatch, redo):
    raw = {"path": str(chain.input), "assume_unchanged": True}
    chain.settings["steps"]["a"]["input"] = raw
    chain.settings["steps"]["c"] |= {"input": [raw, "out.zarr/b"], "model": box()}
    chain.settings["steps"]["d"] = {"input": raw, "model": box(side=1), "output": "out.zarr/d"}

    chain.run()
    edit(chain.input)

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(JobQueue, "_plan_and_lock", stop)
        chain.run(redo=redo)
    assert states(chain) == ["stale"] * 4
    assert [result.computed for result in chain.run()] == [1] * 4
    assert [result.computed for result in chain.run()] == [0] * 4
    assert_equals_a_fresh_run(chain)
