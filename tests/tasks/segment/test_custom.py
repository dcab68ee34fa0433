"""`method: custom`, against its definition on the whole volume."""

import itertools

import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse import coo_array, csgraph

from blockpredict.config.loading import load_config
from blockpredict.tasks.segment.methods.custom.segmenter import Segmenter
from tests.jobs import write_volume
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, blobs, run

# It is not local, so that neighbouring tiles disagree, and its ids are large and have gaps.
SOURCE = """
import numpy as np
from scipy import ndimage

def make(level=None, result="labels", folder=None):
    def segment(image):
        assert image.dtype == np.float32 and image.ndim == 4
        found = ndimage.label(image[-1] > (level or np.quantile(image, 0.75)))[0]
        labels = found.astype(np.uint64) * (2**50 + 1)
        return eval(result)
    return segment
"""


def custom_job(job, values, block, **keys):
    (job.folder / "own.py").write_text(SOURCE)
    job.settings["blocks"]["shape"] = block
    return as_segment_job(job, values, method="custom", factory="own.py:make", **keys)


def reference(image, inside, tile, context, min_size=0):
    """Paint each tile into a whole volume of its own, with ids that no other has."""
    scope = {}
    exec(SOURCE, scope)
    shape, count, tiles, cores = inside.shape, 0, {}, np.zeros(inside.shape, int)
    for corner in itertools.product(*map(range, (0, 0, 0), shape, tile)):
        core = tuple(slice(c, c + t) for c, t in zip(corner, tile, strict=True))
        seen = tuple(
            slice(max(s.start - c, 0), s.stop + c) for s, c in zip(core, context, strict=True)
        )
        if inside[core].any():
            own = (scope["make"]()(image[:, *seen]) >> 50).astype(int) * inside[seen]
            tiles[corner] = np.full(shape, -1)
            tiles[corner][seen] = np.where(own, own + count, 0)
            cores[core], count = tiles[corner][core], count + own.max()
    links = [(0, 0)]
    for (corner, one), step in itertools.product(tiles.items(), np.diag(tile)):
        if (other := tiles.get(tuple(corner + step))) is not None:
            a, b = (each[(one >= 0) & (other >= 0)] for each in (one, other))
            pairs = {(u, v) for u, v in zip(a, b, strict=True) if u and v}
            links += [
                (u, v)
                for u, v in pairs
                if ((a == u) & (b == v)).sum() > ((a == u) | (b == v)).sum() / 2
            ]
    graph = coo_array((np.ones(len(links)), np.transpose(links)), (count + 1,) * 2)
    objects = csgraph.connected_components(graph, directed=False)[1][cores]
    labels = np.zeros(shape, int)
    for name in dict.fromkeys(objects[cores > 0]):
        if (objects == name).sum() >= min_size:
            labels[objects == name] = labels.max() + 1
    return labels


@pytest.fixture
def tiles(monkeypatch):
    """Where the function was called."""
    calls, labels = [], Segmenter.labels
    monkeypatch.setattr(Segmenter, "labels", lambda s, i, at: calls.append(at) or labels(s, i, at))
    return calls


@pytest.mark.parametrize(
    ("block", "tile", "context"),
    [
        ([1, 1, 1], (4, 7, 6), (1, 3, 2)),
        ([5, 30, 7], (4, 7, 6), (1, 3, 2)),
        ([3, 8, 8], (1, 7, 6), (0, 9, 2)),
    ],
)
def test_equals_the_definition_in_any_blocks(job, block, tile, context):
    values, inside = blobs((7, 19, 20), channels=2), np.ones((7, 19, 20), np.uint8)
    inside[3:, 7:, 11:] = 0
    keys = {"tile": tile[tile[0] == 1 :], "context": context[tile[0] == 1 :], "min_size": 3}
    custom_job(job, values, block, **keys)
    job.settings["input"]["normalize"] = {"mean": [128, 64], "std": 64, "clip": [0, 220]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside, **PLACEMENT)
    assert "Inexact" in run(job).text
    image = (values.clip(0, 220) - np.reshape([128, 64], (2, 1, 1, 1))) / 64
    assert np.array_equal(job.stored(), reference(image.astype("f4"), inside, tile, context, 3))


def test_stitch_links_the_sections_and_needs_no_tile_again(job, tiles):
    values = np.zeros((4, 20, 20), np.uint8)
    values[:3, 6:12, 8:13] = values[1:, 15:18, 2:6] = 255
    custom_job(job, values, [2, 8, 8], tile=[8, 8], context=6, args={"level": 0.5})
    run(job)
    assert (job.stored().max(), len(tiles)) == (6, 36)
    job.settings["segment"]["stitch"] = 0.25
    run(job, "--overwrite")
    assert np.array_equal(job.stored(), ndimage.label(values)[0])
    assert len(tiles) == 36


def test_large_and_unmatched_objects_are_counted(job):
    values = np.zeros((1, 30, 30), np.uint8)
    values[0, 2:4, 3:27] = values[0, 14:27, 14:27] = values[0, 9:11, 4:6] = 255
    custom_job(job, values, [1, 10, 10], tile=[10, 10], context=3, args={"level": 0.5})
    text = " ".join(run(job).text.split())
    assert "About 2 object(s) reach further" in text
    assert "cross into" not in text
    assert "About 2 object(s)" in run(job).text  # it is complete
    job.settings["output"]["table"] = "cells.csv"  # leaves work after the merge, as a kill can
    assert "About 2 object(s)" in run(job).text
    job.settings["segment"] |= {"context": 20}
    assert "reach further" not in run(job, "--overwrite").text
    # Only the first row of tiles finds anything.
    job.settings["segment"] |= {
        "context": 3,
        "args": {
            "level": 0.5,
            "result": "labels * (found.shape[1] == 13 and bool(found[0, 2].any()))",
        },
    }
    assert "1 label(s) cross into the next tile" in run(job, "--overwrite").text


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("labels, {}", "a tuple. Return the array of labels alone"),
        ("None", "returned None"),
        ("labels.T", "the shape [6, 5, 2]. Return a label for each voxel: [2, 5, 6]"),
        ("labels > 0", "bool values. Return integers"),
        ("labels / 2", "float64 values"),
        ("found - 1", "the label -1"),
    ],
)
def test_a_wrong_result_stops_the_run(job, result, message):
    custom_job(job, blobs((2, 5, 6)), None, args={"result": result})
    reply = job.cli("run", "--serial")
    assert reply.code
    assert message in " ".join(reply.text.split())


@pytest.mark.parametrize("edit", ["source", "args", "weights"])
def test_code_args_and_their_files_are_settings(job, tiles, edit):
    (weights := job.folder / "net/best.h5").parent.mkdir()
    weights.write_text("1")
    custom_job(job, blobs((2, 5, 6)), None, args={"folder": "net"})
    run(job)
    (job.folder / "own.py").rename(source := job.folder / "moved.py")
    job.settings["segment"]["factory"] = "moved.py:make"
    assert "already complete" in run(job).text
    assert job.status()["complete"]
    if edit == "args":
        job.settings["segment"]["args"]["level"] = 0.6
    else:
        (source if edit == "source" else weights).write_text(SOURCE + "#")
    assert not job.status()["complete"]
    assert "started with other settings" in " ".join(job.cli("run", "--serial").text.split())
    run(job, "--overwrite")
    assert len(tiles) == 2


@pytest.mark.parametrize(
    ("workers", "expected"),
    [({}, ("cpu", 0)), ({"gpus": 2}, ("auto", 2)), ({"device": "cuda"}, ("cuda", 1))],
)
def test_a_gpu_only_if_it_is_asked_for(workers, expected):
    segment = {"method": "custom", "factory": "own.py:make"}
    config = load_config({"segment": segment, "input": "a", "output": "b", "workers": workers})
    again = type(config).model_validate(config.model_dump())
    assert (again.workers.device, again.workers.gpus) == expected
