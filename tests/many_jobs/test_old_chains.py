"""Chains that an earlier release began. What that took from the top is written into each step."""

import numpy as np
import pytest

from blockpredict.jobs.expanding import load_jobs
from tests.many_jobs.test_chain_mask import assert_equals_unmasked_chain, box, set_chain
from tests.migrations.old_runs import as_begun_earlier


def run_as_earlier(job, section, keys):
    """Run with a section's keys in every step. Then move them to the top."""
    steps = job.settings["steps"].values()
    before = [step.get(section) for step in steps]
    for step, own in zip(steps, before, strict=True):
        step[section] = {"path": own, **keys} if own else keys
    job.run()
    for each in load_jobs(job.config).selected:
        as_begun_earlier(each.config.run_folder)
    for step, own in zip(steps, before, strict=True):
        step.update({section: own}) if own else step.pop(section)
    job.settings[section] = keys


def said(reply):
    return reply.code, " ".join(reply.text.split())


def test_a_mask_that_did_not_grow_is_refused_with_both_ways_out(job):
    set_chain(job, {"late": {"model": box()}})
    run_as_earlier(job, "mask", {"path": "mask.zarr"})
    for command in (["plan"], ["run", "--serial"], ["run", "--serial", "--only", "step=late"]):
        code, text = said(job.cli(*command))
        assert code == 2 and "mask.margin was not set" in text
    assert "give this step its own `mask`" in said(job.cli("run", "--serial"))[1]

    job.settings["steps"]["early"]["mask"] = "mask.zarr"
    assert [result.computed for result in job.run()] == [0, 0]
    del job.settings["steps"]["early"]["mask"]
    job.run(overwrite=True)
    assert_equals_unmasked_chain(job, ["late"])


def test_a_mask_that_need_not_grow_resumes(job):
    set_chain(job, {"late": {"segment": {"method": "components"}}})
    run_as_earlier(job, "mask", {"path": "mask.zarr"})
    assert [result.computed for result in job.run()] == [0, 0]


def test_keys_that_changed_no_voxel_resume(job):
    set_chain(job, {"late": {"model": box(side=1)}})
    del job.settings["mask"]
    keys = {"channels": [0], "pad": "reflect", "time": 0, "voxel_size": [40, 4, 4]}
    run_as_earlier(job, "input", keys)
    assert [result.computed for result in job.run()] == [0, 0]


@pytest.mark.parametrize("keys", [{"normalize": "zscore"}, {"pad": "reflect"}])
def test_keys_that_changed_voxels_are_refused(job, keys):
    set_chain(job, {"late": {"model": box()}})
    del job.settings["mask"]
    run_as_earlier(job, "input", keys)
    before = job.stored(job.folder / "out.zarr/late")
    code, text = said(job.cli("run", "--serial"))
    assert code == 1 and "write the key into this step" in text
    early, late = job.run(overwrite=True)
    assert not early.computed and np.abs(late[0].array[:] - before).max() > 1e-3
