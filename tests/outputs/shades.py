"""Jobs of the `Shades` model, and ways to stop one."""

import numpy as np

from blockpredict.config.loading import load_config
from blockpredict.outputs.lifecycle import set_complete
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.marks import Marks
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


def unfinish(job, blocks, level=0):
    """As if the run had been killed just before it marked these blocks."""
    folder = RunFolder(load_config(job.config).run_folder)
    plan = folder.read_plan()
    Marks(folder, plan).clear(
        level, np.isin(np.arange(len(plan.grid(level)) * plan.time_count), blocks)
    )
    for output in plan.outputs:
        set_complete(output, False)
