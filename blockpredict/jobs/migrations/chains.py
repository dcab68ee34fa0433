"""Chains that began before run folder version 3.

There, every step took the `input` keys from the top, a `mask` at the top did not grow, and a step
read only the first time point of a time-lapse.
"""

import re

import numpy as np

from blockpredict.config import InputConfig, RoiConfig
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.migrations.folders import read_plan
from blockpredict.jobs.migrations.stored_plans import is_old
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.volumes.volume import Volume

_OLD_MASK = (
    "In a chain, the release that began this run did not grow the mask at the top, so later steps "
    "are wrong along its edge. Only to keep that result, give this step its own `mask`"
)
_OLD_KEYS = (
    "In a chain, the release that began this run applied the keys at the top also to an earlier "
    "step's output. To keep that result, write the key into this step"
)
_OLD_TIME = (
    "In a chain, the release that began this run read only the first time point of an earlier "
    "step. To keep that result, give this step's input `time: 0`"
)


def roi_as_placed(roi: RoiConfig, first_step: Plan) -> RoiConfig:
    """Return a later step's ROI for the placement that the first step's run began with."""
    stored = read_plan(RunFolder(first_step.config.run_folder))
    if stored is None or not is_old(stored):
        return roi
    now, then = (plan.inputs[0].info.as_given for plan in (first_step, stored))
    axes = slice(-now.ndim, None)
    scale = np.divide(then.voxel_size, now.voxel_size)[axes]
    offset = np.subtract(roi.offset, now.offset[axes]) * scale + then.offset[axes]
    return RoiConfig(offset=offset.tolist(), shape=(scale * roi.shape).tolist(), units="world")


def without_idle_keys(old: Plan, draft: Plan, drafts: Drafts) -> Plan:
    """Return a stored plan without the keys from the top that changed none of its voxels."""
    if len(old.inputs) != len(draft.inputs):
        return old
    inputs = list(old.config.input)
    for index, (was, now) in enumerate(zip(old.config.input, draft.config.input, strict=True)):
        if old.inputs[index].info.as_read.run_id and was != now:
            has_context = any(drafts.task.reach(draft, drafts.sources).context)
            idle = _idle_keys(was, now, drafts.sources.inputs[index], has_context)
            inputs[index] = was.model_copy(update={key: getattr(now, key) for key in idle})
    return old.model_copy(update={"config": old.config.model_copy(update={"input": tuple(inputs)})})


def hints(old: Plan, causes: list[str]) -> list[str]:
    """Say which differences of settings may be this release's, and how to keep the result."""
    return list(dict.fromkeys(filter(None, (_hint(old, cause) for cause in causes))))


def _hint(old: Plan, cause: str) -> str | None:
    if cause.startswith(("mask.margin was not set", "mask was set")):
        return _OLD_MASK
    key = re.match(r"(input|mask)(?:\.(\d+))?\.(\w+)", cause)
    if key is None or key[3] in ("path", "shape", "dtype"):
        return None
    source = old.mask if key[1] == "mask" else old.inputs[int(key[2] or 0)]
    if not (source and source.info.as_read.run_id):
        return None
    return _OLD_TIME if "time was not set" in cause else _OLD_KEYS


def _idle_keys(was: InputConfig, now: InputConfig, volume: Volume, has_context: bool) -> list[str]:
    # The number of channels is compared in any case, as are the placement and the normalisation.
    info, times = volume.info, tuple(range(volume.time_count))
    is_idle = {
        "gaps": True,
        "axes": now.axes is None and was.axes is not None and "".join(was.axes) in "tczyx",
        "time": (was.time, now.time) == (times, "all") or (was.time, now.time) == (0, None),
        "channels": now.channels is None and was.channels == tuple(range(info.channels)),
        "resample": not info.resampled,
        "pad": not has_context,
    }
    return [key for key in is_idle if is_idle[key]]
