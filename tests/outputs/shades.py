"""Jobs of the `Shades` model, and ways to stop one."""

import numpy as np

from blockpredict.config.loading import load_config
from blockpredict.jobs.stored import Stored
from blockpredict.outputs.lifecycle import set_complete
from blockpredict.tasks.task import record_of
from tests.outputs import models


def use(job, name="Shades", **output):
    job.settings["model"] = {"factory": f"{models.__file__}:{name}"}
    job.settings["output"] |= output


def shades(raw):
    values = raw / 255
    return np.stack([values, 1 - values, np.full_like(values, 0.7)])


def assert_close(found, wanted, tolerance=1e-6):
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


def stored_record(job):
    return record_of(Stored.read(load_config(job.config)).plan)


def unfinish(job, blocks, level=0):
    """As if the run had been killed just before it marked these blocks."""
    record = stored_record(job)
    record.clear({f"s{level}": np.isin(np.arange(len(record.plan.blocks(level))), blocks)})
    for output in record.plan.outputs:
        set_complete(output, False)
