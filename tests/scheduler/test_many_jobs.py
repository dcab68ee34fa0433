"""One scheduler over several jobs."""

import numpy as np
import pytest
import zarr

from blockpredict.config.loading import load_config
from blockpredict.errors import IncompleteError, VolumeError
from blockpredict.jobs.job import Job
from blockpredict.jobs.planner import Planner
from blockpredict.outputs.expected import expected_arrays
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.scheduler import Scheduler
from blockpredict.volumes.sources import Sources
from tests import nets
from tests.reference import whole_pass

SECOND_NET = {"factory": f"{nets.__file__}:unet", "args": {"inputs": 2, "seed": 1}}
EITHER_WAY = pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.slow)])


def job_for(base, name, after=(), **settings):
    config = load_config(base.settings | {"output": str(base.folder / name)} | settings)
    return Job(config, Sources(config), after)


def second_net(base, name, first):
    return job_for(base, name, [first], model=SECOND_NET, input=first.config.output[0].path)


def run(base, jobs, serial):
    Scheduler(jobs, base.folder / "home", Observer(), serial, overwrite=False).run()


@EITHER_WAY
def test_one_worker_does_every_job_and_a_reader_follows_its_source(job, serial):
    first, other = job_for(job, "a.zarr"), job_for(job, "b.zarr")
    run(job, [reader := second_net(job, "c.zarr", first), first, other], serial)

    expected = job.expected()
    net = nets.unet(inputs=2, seed=1)
    chained = whole_pass(net, expected, (4, 6, 6), (1, 2, 2), normalize=lambda x: x)
    for each, values in [(first, expected), (other, expected), (reader, chained)]:
        array = zarr.open_array(each.config.output[0].path, mode="r")
        np.testing.assert_allclose(array[:], values, rtol=0, atol=1e-5)
        assert array.attrs["blockpredict"]["complete"] and each.outcome.progress.computed == 12
    assert len(list((job.folder / "home").glob("journals/*/*.jsonl"))) == (not serial)
    assert not list(job.folder.rglob("session.json"))


@EITHER_WAY
def test_a_job_that_fails_stops_only_those_that_read_it(job, faults, serial):
    faults.set(poison="raise")
    sound_net = {"factory": f"{nets.__file__}:unet"}
    refused = job_for(job, "a.zarr", input=str(job.folder / "absent.zarr"))
    failing, sound = job_for(job, "b.zarr"), job_for(job, "c.zarr", model=sound_net)
    reader = second_net(job, "d.zarr", failing)
    run(job, [refused, failing, reader, sound], serial)

    assert isinstance(refused.error, VolumeError)
    assert isinstance(failing.error, IncompleteError) and "block 1 " in str(failing.error)
    assert "b.zarr, which is not complete" in str(reader.error)
    assert sound.outcome and not (job.folder / "d.zarr").exists()


def test_a_job_is_planned_from_an_input_that_does_not_exist_yet(job):
    first = job_for(
        job, "a.zarr", roi={"offset": [2, 4, 6], "shape": [8, 20, 30], "units": "voxels"}
    )
    source = {"path": first.config.output[0].path, "normalize": "zscore"}
    config = job_for(job, "b.zarr", model=SECOND_NET, input=source).config
    expected = expected_arrays(Planner(first.config, first.sources).draft)
    early = Planner(config, Sources(config, expected=expected)).decide().plan
    assert not (job.folder / "a.zarr").exists()

    run(job, [first], serial=True)
    late = Planner(config, Sources(config)).decide().plan
    fields = {"begin", "offset", "levels", "block_shape", "outputs", "model"}
    assert early.model_dump(include=fields) == late.model_dump(include=fields)
    assert early.offset == (160, 24, 36)
