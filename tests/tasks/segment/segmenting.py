"""Segment jobs on small volumes, and what the reference makes of the same."""

import csv
from fractions import Fraction

import numpy as np
from scipy import ndimage

from tests.jobs import write_volume
from tests.tasks.segment import reference

BACKWARD = [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]
PLACEMENT = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}


def blobs(shape, seed=0, levels=256, blur=1.0, channels=None):
    """Smooth noise over all of uint8. Few `levels` give many ties."""
    rng = np.random.default_rng(seed)
    values = ndimage.gaussian_filter(
        rng.normal(size=(channels or 1, *shape)), [0, *[blur] * len(shape)]
    )
    unit = (0.5 + values / (4 * values.std() or 1)).clip(0, 1)
    stored = np.rint(np.rint(unit * (levels - 1)) * 255 / (levels - 1)).astype(np.uint8)
    return stored if channels else stored[0]


def as_segment_job(job, values, **segment):
    """Turn a `Job` into one that segments `values`."""
    job.raw = values
    write_volume(job.input, values, **PLACEMENT)
    del job.settings["model"]
    job.settings["segment"] = segment
    return job


def run(job, *arguments):
    reply = job.cli("run", "--serial", *arguments)
    assert reply.code == 0, reply.text
    return reply


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def stored_units(threshold):
    return Fraction(str(threshold)) * 255


def expected(values, inside=None, **settings):
    """The reference's labels for uint8 `values`, with a channel axis if the method has one."""
    inside = np.ones(values.shape[-3:], bool) if inside is None else inside
    usual = 8 if settings["method"] == "agglomerate" and settings.get("boundaries") else 0
    return reference.filled(
        _merged(values, inside, **settings), settings.get("fill", usual), inside
    )


def _merged(values, inside, *, method, threshold, min_size=0, **settings):
    limit = stored_units(threshold)
    if method == "components":
        values = 255 - values if settings.get("boundaries") else values
        return reference.components(values * inside, float(limit), min_size)
    if method == "seeded":
        below = float(stored_units(settings["seed_below"]))
        growth = settings.get("steps", 16), settings.get("min_seed", 0), min_size
        return reference.seeded(values[0] * inside, values[1], float(limit), below, *growth)
    sign = sum(settings.get("neighborhood", BACKWARD)[0])
    axes = range(inside.ndim)
    if settings.get("boundaries"):
        values = np.stack([255 - np.maximum(values, np.roll(values, 1, d)) for d in axes])
    values = np.stack([values[d] * (inside & np.roll(inside, -sign, d)) for d in axes])
    shaping = settings.get("smooth", 1), settings.get("per_section", False)
    return reference.agglomerate(values, limit, min_size, sign, *shaping)
