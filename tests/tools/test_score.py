"""`score`, against scikit-image's metrics and sums over whole volumes."""

import json

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from skimage import metrics

from blockpredict.tools import metrics as own_metrics
from blockpredict.tools import score as scoring
from tests.jobs import write_volume
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, blobs

SHAPE = (12, 30, 40)
OBJECTS = ndimage.label(blobs(SHAPE) > 170)[0].astype(np.uint32)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(scoring, "_PIECE_VOXELS", 1000)
    monkeypatch.setattr(own_metrics, "_LEAST_ROWS_TO_POOL", 10)


@pytest.fixture
def segmented(job):
    as_segment_job(job, blobs(SHAPE), method="components", threshold=0.6, min_size=20).run()
    return job


def scored(job, truth, **placement):
    path = write_volume(job.folder / "truth.zarr", truth, **PLACEMENT | placement)
    reply = job.cli("score", "--truth", path, "--json")
    assert reply.code == 0, reply.text
    return json.loads(reply.out)


def assert_object_scores(found, truth, labels):
    each_0_apart = np.where(
        labels, labels, labels.max() + 1 + np.indices([labels.size]).reshape(labels.shape)
    )
    pair = truth.astype(int), each_0_apart.astype(int)
    wanted = [
        *metrics.variation_of_information(*pair, ignore_labels=[0]),
        metrics.adapted_rand_error(*pair)[0],
    ]
    assert max(wanted) > 0.1
    assert [found[name] for name in ("voi_split", "voi_merge", "adapted_rand")] == pytest.approx(
        wanted, abs=1e-9
    )


def dice(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def test_objects_agree_with_scikit_image_whatever_their_ids(segmented):
    huge = np.where(OBJECTS, OBJECTS + np.uint64(2**63), np.uint64(0))
    assert_object_scores(scored(segmented, huge), OBJECTS, segmented.stored())


def overlaps_of(*images):
    each = [own_metrics.Overlaps() for _ in images]
    for overlaps, pair in zip(each, images, strict=True):
        overlaps.add(overlaps.count(*map(np.array, pair)))
    return own_metrics.Overlaps.apart(each)


def test_unlabelled_membrane_is_no_merge_and_an_empty_result_is_not_perfect():
    truth = [1, 1, 1, 1, 2, 2, 2, 2]
    membrane = overlaps_of((truth, [1, 1, 1, 0, 0, 2, 2, 2]))
    split, merge, _ = membrane.object_errors()
    assert (merge, membrane.unlabelled()) == (0, 0.25)
    assert 0 < split < overlaps_of((truth, [0] * 8)).object_errors()[0]


def test_objects_match_at_most_once_and_only_within_their_time_point():
    halved = [1, 1, 2, 2, 2, 2, 0, 0], [1, 2, 3, 3, 3, 0, 0, 4]
    swapped = [1, 2], [2, 1]
    f1, precision = overlaps_of(halved, swapped).matches()
    assert f1 == {0.5: 8 / 10, 0.75: 6 / 10, 0.9: 4 / 10}
    assert precision == {0.5: 4 / 6, 0.75: 3 / 7, 0.9: 2 / 8}


def test_a_coarser_truth_in_other_units_is_compared_where_it_overlaps(segmented):
    truth = OBJECTS[:, ::2, ::2]
    found = scored(
        segmented,
        truth,
        resolution=[0.04, 0.008, 0.008],
        offset=[0.2, -0.008, 0.012],
        units=["um"] * 3,
    )
    fine = truth.repeat(2, 1).repeat(2, 2)
    assert found["voxels"] == 9 * 26 * 40
    assert_object_scores(found, fine[:9, 4:], segmented.stored()[3:, :26])


def test_a_bare_tiff_lies_on_the_input_and_the_mask_is_left_out(job):
    as_segment_job(job, blobs(SHAPE), method="components", threshold=0.6)
    inside = np.indices(SHAPE)[2] > 19
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype("u1"), **PLACEMENT)
    job.settings["roi"] = {"offset": [2, 0, 0], "shape": [10, 30, 40], "units": "voxels"}
    job.run()
    tifffile.imwrite(path := job.folder / "truth.tif", OBJECTS, metadata={"axes": "ZYX"})
    found = json.loads(job.cli("score", "--truth", path, "--json").out)
    assert_object_scores(found, OBJECTS[2:, :, 20:], job.stored()[:, :, 20:])
    tifffile.imwrite(path, OBJECTS[:5], metadata={"axes": "ZYX"})
    assert "can't be placed" in job.cli("score", "--truth", path).err
    tifffile.imwrite(path, np.stack([0 * OBJECTS, OBJECTS]), metadata={"axes": "TZYX"})
    assert "Set --truth.time" in job.cli("score", "--truth", path).err
    reply = job.cli("score", "--truth", path, "--truth-set", "time=1", "--json")
    assert json.loads(reply.out) == found


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_probabilities_get_dice_at_half_and_at_the_best_threshold(job, dtype):
    values = blobs(SHAPE, channels=2)
    job.set_raw(values)
    job.settings["model"] = {"factory": "torch.nn:Identity", "input_shape": [4, 4, 4]}
    job.settings["output"]["dtype"] = dtype
    job.run()
    truth = values[1] > 180
    found = scored(job, truth.astype(np.uint8) * 255)
    assert (found["channel"], found["best_threshold"]) == (
        1,
        0.71 if dice(values[1] > 181, truth) > dice(values[1] > 178, truth) else 0.7,
    )
    assert found["best_dice"] == pytest.approx(max(dice(values[1] > n, truth) for n in (178, 181)))
    assert [part["dice"] for part in found["parts"]] == pytest.approx(
        [dice(each > 127, truth) for each in values]
    )
    both = scored(job, (values > 180).astype(np.uint8))
    assert both["dice"] == pytest.approx(np.mean([dice(each > 127, each > 180) for each in values]))


def test_classes_get_dice_each(job):
    job.set_raw(blobs(SHAPE, channels=3))
    job.settings["model"] = {"factory": "torch.nn:Identity", "input_shape": [4, 4, 4]}
    job.settings["output"]["argmax"] = True
    job.run()
    truth = np.roll(job.stored(), 1, 2)
    wanted = [dice(job.stored() == label, truth == label) for label in (1, 2)]
    assert [part["dice"] for part in scored(job, truth)["parts"]] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("truth", "placement", "words"),
    [
        (OBJECTS, {"offset": [8000, 0, 0]}, "does not overlap"),
        (OBJECTS * 0, {}, "The truth is 0"),
        (OBJECTS / 3, {}, "not whole numbers"),
        (np.stack([OBJECTS] * 2), {}, "has 2 channels"),
    ],
)
def test_a_truth_that_cannot_be_compared_is_refused(segmented, truth, placement, words):
    path = write_volume(segmented.folder / "truth.zarr", truth, **PLACEMENT | placement)
    reply = segmented.cli("score", "--truth", path)
    assert (reply.code, words in reply.err) == (2, True), reply.text


def test_an_incomplete_output_and_logits_are_refused(job):
    path = write_volume(job.folder / "truth.zarr", OBJECTS, **PLACEMENT)
    assert "is not complete" in job.cli("score", "--truth", path).err
    job.settings["input"]["normalize"] = "none"
    job.run()
    assert "holds no probabilities" in job.cli("score", "--truth", path).err


def test_jobs_are_ranked_each_against_its_own_truth(job):
    as_segment_job(job, blobs(SHAPE), method="components", threshold="{threshold}")
    job.settings["for_each"] = {"crop": ["a"], "threshold": [0.4, 0.667, 0.6]}
    job.settings["output"] = "out.zarr/{crop}/{threshold}"
    write_volume(job.folder / "a.zarr", OBJECTS, **PLACEMENT)
    job.run()
    truth = ("--truth", f"{job.folder}/{{crop}}.zarr")
    jobs = json.loads(job.cli("score", *truth, "--json").out)["jobs"]
    assert [each["values"]["threshold"] for each in jobs] == [0.667, 0.6, 0.4]
    assert jobs[0]["voi_split"] == jobs[0]["voi_merge"] == 0
    assert job.cli("score", *truth).out.splitlines()[1].startswith("crop=a threshold=0.667")
    assert "no such name" in job.cli("score", "--truth", "{well}.zarr").err


def test_labels_of_another_threshold_are_not_scored_as_this_one(segmented):
    segmented.settings["segment"]["threshold"] = 0.3
    truth = write_volume(segmented.folder / "truth.zarr", OBJECTS, **PLACEMENT)
    reply = segmented.cli("score", "--truth", truth)
    assert reply.code == 2
    assert "is stale" in reply.err and "segment.threshold" in reply.err


def test_a_segmented_time_lapse_is_scored_previewed_and_verified(job):
    frames = np.stack([blobs(SHAPE, seed) for seed in (0, 1)])
    as_segment_job(job, frames[0], method="components", threshold=0.6)
    write_volume(job.input, frames, axis_names=["t", "z", "y", "x"])
    job.settings["input"]["time"] = "all"
    job.run()
    truth = np.stack([ndimage.label(frame > 153)[0] for frame in frames]).astype(np.uint32)
    truth[1] = np.where(truth[1], truth.max() + 1 - truth[1], 0)  # ids are not tracked
    path = write_volume(job.folder / "truth.zarr", truth, axis_names=["t", "z", "y", "x"])
    reply = job.cli("score", "--truth", path, "--json")
    found = json.loads(reply.out)
    assert found["voxels"] == truth.size
    assert [found[name] for name in ("voi_split", "voi_merge", "adapted_rand")] == [0, 0, 0]
    assert found["f1"] == found["average_precision"] == {"0.5": 1, "0.75": 1, "0.9": 1}
    reply = job.cli("preview", "-o", job.folder / "preview.png")
    assert reply.code == 0, reply.text
    assert f"as set: {ndimage.label(frames[0, 1:11] > 153)[1]} object(s)" in reply.out
    assert "24 block(s) against the input" in job.cli("verify", "--sample", 100).out
