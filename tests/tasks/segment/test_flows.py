"""`method: flows` against a reference that holds the whole volume."""

import numpy as np
import pytest

from tests.jobs import write_volume
from tests.tasks.segment.flows_reference import cells, noisy_flows
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, run


def as_flows_job(job, values, block=(8, 24, 24), **segment):
    job.settings["blocks"]["shape"] = block
    return as_segment_job(job, values, method="flows", **segment)


def disc(radius, side=48):
    """One cell in the middle of a section, with perfect flows."""
    towards = side // 2 + 0.4 - np.indices((1, side, side))[1:]
    distance = np.hypot(*towards)
    return np.float32([*(5 * towards / distance.clip(1)), 2 * (radius - distance)])


@pytest.mark.parametrize(
    ("shape", "axes", "block", "settings"),
    [
        ((3, 34, 45), 2, (2, 17, 23), {}),
        ((1, 28, 36), 2, (1, 7, 9), {"reach": 3, "steps": 9, "flow_error": 0, "min_size": 0}),
        ((1, 50, 60), 2, (1, 25, 20), {"threshold": -9, "reach": 9, "flow_error": 0.5}),
        ((8, 40, 44), 2, (3, 20, 25), {"stitch": 0.3, "min_size": 80, "steps": 30}),
        ((14, 24, 26), 3, (5, 13, 15), {"steps": 41}),
        ((14, 24, 26), 3, (7, 12, 13), {"steps": 22, "reach": 2, "threshold": -1}),
        ((1, 40, 44), 3, (1, 16, 16), {"steps": 20}),
    ],
)
def test_labels_equal_those_of_the_whole_volume(job, shape, axes, block, settings):
    values = noisy_flows(shape, axes)
    run(as_flows_job(job, values, block, **settings))
    expected = cells(values, **settings)
    assert expected.max() > 3
    np.testing.assert_array_equal(job.stored(), expected)


def test_a_mask_is_background_also_in_holes_and_between_stitched_sections(job):
    values, inside = (
        noisy_flows((6, 32, 32), 2),
        np.random.default_rng(0).random((6, 32, 32)) > 0.02,
    )
    inside[2:4, :16] = False  # whole blocks
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", np.uint8(inside), **PLACEMENT)
    run(as_flows_job(job, values, (2, 16, 16), stitch=0.2, steps=30))
    expected = cells(values, stitch=0.2, steps=30, inside=inside)
    np.testing.assert_array_equal(job.stored(), expected)


def test_a_cell_swallows_what_it_surrounds_and_ignores_values_that_are_not_finite(job):
    y, x = np.indices((1, 48, 48))[1:] - 24.4
    distance, along = np.hypot(y, x), np.arctan2(y, x).clip(-0.3, 0.3) * 16
    inward = (distance - 13).clip(-3, 3)  # The ring flows around the inner cell, to its right.
    ring = [-(x * along + y * inward) / distance, (y * along - x * inward) / distance]
    values = np.float32(np.where(distance < 8, disc(5), [*ring, 3 - abs(distance - 13)]))
    values[:, 0, 11, 24], values[0, 0, 37, 24] = np.nan, np.inf
    run(as_flows_job(job, values, flow_error=0))
    np.testing.assert_array_equal(job.stored(), distance < 16)


def test_flows_stored_as_integers_are_taken_by_their_meaning(job):
    stored = np.uint8(np.rint((noisy_flows((1, 40, 40), 2).clip(-8, 7.9) + 8) * 16))
    job.settings["input"]["normalize"] = {"mean": 128, "std": 16}
    run(as_flows_job(job, stored))
    np.testing.assert_array_equal(job.stored(), cells(np.float32(stored) / 16 - 8))


def test_each_setting_gives_its_own_labels_over_the_fragments_of_another(job):
    values = noisy_flows((2, 32, 32), 2)
    as_flows_job(job, values, (2, 32, 32))
    settings, results = {"reach": 2, "steps": 4, "flow_error": 0}, []
    changes = {"reach": 8}, {"steps": 30}, {"threshold": 3}, {"flow_error": 0.3}, {"stitch": 0.1}
    for change in ({}, *changes):
        settings |= change
        job.settings["segment"] |= settings
        run(job, "--overwrite")
        results.append(job.stored())
        np.testing.assert_array_equal(results[-1], cells(values, **settings))
    assert not any(map(np.array_equal, results, results[1:]))


def test_a_cell_beyond_the_default_reach_stops_the_run_until_reach_is_set(job):
    as_flows_job(job, disc(15)).set_raw(disc(15), diameter=4)
    reply = job.cli("run", "--serial")
    assert reply.code and "1 object(s) are too large for segment.reach 12" in reply.text
    job.settings["segment"]["reach"] = 12
    assert "1 object(s) are too large" in run(job).text
    np.testing.assert_array_equal(job.stored(), cells(disc(15), reach=12))
    job.settings["segment"]["reach"] = 16
    assert "segment.reach was 12" in job.cli("run", "--serial").text
    assert "too large" not in run(job, "--overwrite").text
    np.testing.assert_array_equal(job.stored(), disc(15)[-1] > 0)


_CELL = np.where(disc(12)[-1] > 0, disc(12), np.float32([0, 0, -5])[:, None, None, None])


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (_CELL[:2], {}, "takes three channels"),
        (_CELL * np.float32([0.2, 0.2, 1])[:, None, None, None], {}, "about 1 long"),
        (_CELL[[2, 0, 1]], {}, "Put the logit last"),
        (1 / (1 + np.exp(-_CELL)), {}, "with no activation"),
        (np.stack([*_CELL[:2], 1 / (1 + np.exp(-_CELL[2]))]), {}, "is a probability"),
        (_CELL[[0, 0, 1, 2]], {"stitch": 0.2}, "segment.stitch is for flows within sections"),
        (_CELL[[0, 0, 1, 2]], {"flow_error": 1}, "segment.flow_error is for flows within"),
    ],
)
def test_what_is_no_flow_field_is_refused(job, values, settings, message):
    reply = as_flows_job(job, values, **settings).cli("run", "--serial")
    assert reply.code and message in " ".join(reply.text.split())
    assert not job.output.exists()
