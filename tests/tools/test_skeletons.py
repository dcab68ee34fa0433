"""`score --skeletons`, on rows of boxes whose run lengths can be worked out by hand."""

import gzip
import json
import zipfile

import numpy as np
import pytest

import blockpredict
from blockpredict.errors import RefusedError
from blockpredict.outputs.arrays import OutputArray
from blockpredict.tools.swc import read_skeletons
from tests.tasks.segment.segmenting import as_segment_job

PLAIN = "1 0 1 2 3 1 -1\n2 0 4 5 6 1 1\n3 0 7 8 9 1 2\n"
DIALECTS = {
    "windows": ("\ufeff# µm\n\n" + PLAIN).replace("\n", " \r\n").encode(),
    "latin-1 and old Mac": ("# µm\n" + PLAIN).replace("\n", "\r").encode("latin-1"),
    "utf-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode()),
    "titles and commas": ('"n","type","X","Y","Z","r","up"\n' + PLAIN.replace(" ", ",")).encode(),
    "floats": b"1.0\t0\t1\t2\t3\tNA\t-1.0\n2e0\t0\t4\t5\t6\tNA\t1.0\n3.0\t0\t7\t8\t9\tNA\t2.0",
    "root of 0": PLAIN.replace("-1", "0").replace("\n", " 9 9 # more\n").encode(),
    "from 0": b"0 0 1 2 3 1 -1\n9007199254740993 0 4 5 6 1 0\n1 0 7 8 9 1 9007199254740993",
    "offset": b"# OFFSET 1 2 3\n1 0 0 0 0 1 -1\n2 0 3 3 3 1 1\n3 0 6 6 6 1 2\n",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_give_the_same_nodes(tmp_path, dialect):
    (tmp_path / "a.swc").write_bytes(DIALECTS[dialect])
    found = read_skeletons(str(tmp_path / "a.swc"))
    assert found.places.tolist() == [[3, 2, 1], [6, 5, 4], [9, 8, 7]]
    assert found.parents.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("4 0 1 2 3 1", "it has 6 field"),
        ("4 0 1 nan 3 1 3", "'nan' is not a number"),
        ("2 0 1 2 3 1 3", "node 2 is also on line 3"),
        ("4 0 1 2 3 1 7", "there is no node 7"),
        ("4 0 1 2 3 1 5\n5 0 1 2 3 1 4", "this node is its own ancestor"),
        ("4 0 1 2 3 1 5\n5 0 1 2 3 1 6\n6 0 1 2 3 1 4", "this node is its own ancestor"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, line, words):
    (tmp_path / "a.swc").write_text(f"# header\n{PLAIN}{line}")
    with pytest.raises(RefusedError, match=f"a.swc, line 5: {words}"):
        read_skeletons(str(tmp_path))


def test_folders_patterns_and_zips_leave_out_what_is_no_tracing(tmp_path):
    files = {"a.swc": PLAIN, "b.SWC": PLAIN, "._a.swc": "\0\5", "notes.txt": "text", "c.swc": ""}
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        (tmp_path / "in").mkdir()
        for name, text in files.items():
            (tmp_path / "in" / name).write_text(text)
            archive.writestr(f"in/{name}", text)
    for path in ("in", "in/*", "all.zip"):
        found = read_skeletons(f"{tmp_path}/{path}")
        assert found.parents.tolist() == [0, 0, 1, 3, 3, 4]
        assert found.neurons.tolist() == [0, 0, 0, 3, 3, 3]


def trace(y, columns, first=1, scale=(4, 4, 40), corner=(14, 10, 100)):
    """A line along x in the first section, with its last node first."""
    rows = [
        [first + n, 0, *np.multiply([x, y, 0], scale) + corner, 1, first + n - 1 if n else -1]
        for n, x in enumerate(columns)
    ]
    return "".join(" ".join(map(str, row)) + "\n" for row in reversed(rows))


@pytest.fixture
def rows(job):
    """Two neurons along x, with a weak spot in one and a weaker bridge between them."""
    values = np.zeros((12, 30, 40), np.uint8)
    values[0, [2, 6]], values[0, 2, 10], values[0, 3:6, 30] = 255, 150, 100
    as_segment_job(job, values, method="components", threshold="{threshold}")
    job.settings |= {"for_each": {"threshold": [0.2, 0.5, 0.8]}, "output": "out.zarr/{threshold}"}
    job.run()
    return job


def test_thresholds_are_ranked_by_run_length_from_the_chunks_under_nodes(rows, monkeypatch):
    (rows.folder / "a.swc").write_text(trace(2, range(40)))
    (rows.folder / "b.swc").write_text(trace(6, range(0, 50, 5)))  # it leaves the volume
    read, boxes = OutputArray.read, []
    monkeypatch.setattr(OutputArray, "read", lambda own, roi: boxes.append(roi) or read(own, roi))
    reply = rows.cli("score", "--skeletons", rows.folder / "*.swc", "--json")
    whole, split = (39**2 + 35**2) * 4 / 74, (9**2 + 28**2 + 35**2) * 4 / 74
    assert [
        (job["values"]["threshold"], job["erl"], job["max_erl"], job["merges"], job["splits"])
        for job in json.loads(reply.out)["jobs"]
    ] == [
        pytest.approx(row)
        for row in [(0.5, whole, whole, 0, 0), (0.8, split, whole, 0, 1), (0.2, 0, whole, 1, 0)]
    ]
    assert len(boxes) == 3 * 3  # of 12 chunks in each job
    table = rows.cli("score", "--skeletons", rows.folder).out
    assert table.splitlines()[1].startswith("threshold=0.5") and "2 of 50 nodes" in table


def test_python_scores_the_trees_of_one_file_in_other_units(rows):
    file, in_voxels = rows.folder / "all.swc", {"scale": 1, "corner": 0}
    file.write_text(trace(2, range(40), **in_voxels) + trace(6, range(40), 100, **in_voxels))
    with pytest.raises(RefusedError, match=r"(?s)No edge .*--skeleton-units"):
        blockpredict.score(rows.config, skeletons=file)
    truth = rows.folder / "out.zarr/0.5"
    scores = blockpredict.score(rows.config, truth=truth, skeletons=file, skeleton_units="voxels")
    assert [(each.values["threshold"], each.merges) for each in scores[::2]] == [(0.5, 0), (0.2, 1)]
    assert (scores[0].erl, scores[0].units, scores[0].f1[0.9]) == (39 * 4, "nm", 1)
