"""The merge gives the same bytes whatever its memory, and keeps what it has done."""

import json
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from pyarrow import parquet
from scipy.sparse import coo_array, csgraph

from blockpredict.config.quantities import parse_bytes
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.tasks.segment import merged_labels
from blockpredict.tasks.segment.block_files import KeptSeries
from blockpredict.tasks.segment.contacts import NO_CONTACTS, rank_of_mean, up_to
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.kernels.agglomeration import agglomerate
from blockpredict.tasks.segment.kernels.region_graph import pool
from blockpredict.tasks.segment.merging import FragmentTables, merge_named
from blockpredict.tasks.segment.methods.agglomerate import bands
from blockpredict.tasks.segment.ranges import Scratch
from tests.jobs import write_volume
from tests.tasks.segment import reference
from tests.tasks.segment.segmenting import (
    BACKWARD,
    PLACEMENT,
    as_segment_job,
    blobs,
    expected,
    run,
)

SETTINGS = {"method": "agglomerate", "threshold": 0.6, "neighborhood": BACKWARD, "smooth": 0}


@pytest.fixture
def neurons(job):
    values = blobs((12, 30, 40), channels=3, levels=6, blur=0.7)
    return as_segment_job(job, values, **SETTINGS, memory="100kB")


def assert_right(job):
    np.testing.assert_array_equal(job.stored(), expected(job.raw, **job.settings["segment"]))


def random_contacts(rng, nodes, count, reach):
    u, sizes = rng.integers(0, nodes, count), rng.integers(1, 4, count)
    means = rng.choice(np.linspace(0, 255, rng.choice([2, 4, 256])).astype(int), count)
    v = (u + rng.integers(0, reach, count)) % nodes
    return np.stack([u, v, means * sizes, sizes, rng.permutation(count)], 1)


def connected(count, u, v):
    """Number the sets that the pairs connect from 1, by their lowest nodes."""
    graph = coo_array((np.ones(len(u)), (u, v)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1] + 1


@pytest.mark.parametrize("room", [3, 40, 10**6])
def test_bands_make_the_merges_of_one_pass(monkeypatch, tmp_path, room):
    monkeypatch.setattr(bands, "_ROWS_IN_CACHE", 64)
    for rng in map(np.random.default_rng, range(2 if room == 3 else 6)):
        contacts = random_contacts(rng, 80, 300, rng.choice([4, 80]))
        last = rank_of_mean(Fraction(int(rng.choice([0, 85]))))
        wanted = agglomerate(pool(contacts.copy()), np.zeros(80, bool), last)[0]
        scratch = Scratch(room * bands.BYTES_PER_CONTACT, tmp_path)
        found = np.concatenate([NO_CONTACTS, *bands.merge_in_bands([contacts], last, scratch)])
        assert len(wanted) > 20
        assert sorted(found[:, 2:].tolist()) == sorted(wanted[:, 2:].tolist())


def test_bands_stay_within_their_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(bands, "_ROWS_IN_CACHE", 512)
    contacts, memory = random_contacts(np.random.default_rng(4), 20_000, 100_000, 50), 2 * 10**6
    # Each thread and the caller also hold a batch and its sifted copy, whatever the memory.
    batches = (bands._MOST_THREADS + 1) * 2 * contacts[:512].nbytes
    list(bands.merge_in_bands([contacts[:99].copy()], (0, 1, -1), Scratch(memory)))  # compiles
    tracemalloc.start()
    try:
        merges = map(len, bands.merge_in_bands([contacts], (0, 1, -1), Scratch(memory, tmp_path)))
        assert sum(merges) > 19_000
        assert tracemalloc.get_traced_memory()[1] < memory + batches
    finally:
        tracemalloc.stop()


def test_means_are_compared_exactly_where_floats_tie():
    # Node 1 can join only one of its neighbours, since they repel each other.
    big = 10**15
    graph = [[0, 1, 200 * big, big, 0], [1, 2, 200 * big + 1, big, 1], [0, 2, 0, 10 * big, 2]]
    assert up_to(np.array(graph), (200 * big + 1, big, 1)).tolist() == [False, True, False]
    merges, _ = agglomerate(np.array(graph), np.zeros(3, bool), (100, 1, -1))
    assert [sorted(row) for row in merges[:, :2].tolist()] == [[1, 2]]


@pytest.mark.parametrize("memory", [3000, 10**9])
def test_names_and_links_join_across_any_blocks(tmp_path, memory):
    rng, grid = np.random.default_rng(0), BlockGrid((1, 1, 600), (1, 1, 50))
    names = rng.integers(-(2**63), 2**63 - 1, 500)
    voxels, links = rng.integers(0, 400, 600), rng.integers(0, 500, (240, 2))
    blocks = [
        Fragments.named(
            np.arange(1, 51).reshape(1, 1, 50), names[own], grid.roi(n), grid.shape, names[pairs]
        ).tables
        for n, (own, pairs) in enumerate(
            zip(np.split(voxels, 12), np.split(links, 12), strict=True)
        )
    ]
    objects = merge_named(FragmentTables(grid, blocks.__getitem__, Scratch(memory, tmp_path)), 3)
    wanted = reference._canonical(connected(500, *links.T)[voxels], 3)
    np.testing.assert_array_equal(np.concatenate([each for _, each in objects.labels]), wanted)
    assert objects.count == wanted.max() > 30


def test_memory_and_blocks_change_no_byte(neurons, monkeypatch):
    job, results = neurons, []
    job.settings["output"] |= {"table": "objects.csv", "graph": "merges.parquet"}
    monkeypatch.setattr(merged_labels, "_LABELS_IN_A_PAGE", 300)
    for memory, block, is_in_bands in [("100kB", [6, 16, 16], True), ("1GB", [12, 30, 21], False)]:
        job.settings["segment"]["memory"], job.settings["blocks"]["shape"] = memory, block
        run(job, "--overwrite")
        assert_right(job)
        assert (len(list(job.run_folder.glob("pieces/*/tree/*"))) > 5) == is_in_bands
        results.append([(job.folder / f).read_bytes() for f in ("objects.csv", "merges.parquet")])
    assert results[0] == results[1]


def test_a_stopped_merge_goes_on_after_its_last_band(neurons, monkeypatch):
    job, stored, append = neurons, [], KeptSeries.append

    def stop_after_three(series, tables):
        assert len(stored) != 3 or job.settings["segment"]["memory"] != "100kB"
        append(series, tables)
        stored.append(tables["merges"])

    monkeypatch.setattr(KeptSeries, "append", stop_after_three)
    assert job.cli("run", "--serial").code == 1
    job.settings["segment"]["memory"] = "200kB"
    run(job)
    assert_right(job)
    numbers = np.concatenate(stored)[:, -1]
    assert len(stored) > 4 and len(set(numbers)) == len(numbers)


def test_only_a_threshold_below_the_floor_merges_again(neurons, agglomerations):
    job = neurons
    for threshold, floor, count in [(0.6, 0.5, 1), (0.5, None, 1), (0.45, None, 2), (0.3, 0, 2)]:
        job.settings["segment"] |= {"threshold": threshold, "floor": floor}
        run(job, "--overwrite")
        assert_right(job)
        assert len(agglomerations) == count


def test_the_graph_connects_the_fragments_into_the_objects_of_any_threshold(neurons):
    job, inside = neurons, np.ones((12, 30, 40), bool)
    inside[:, :20, 30:] = False
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype("u1"), **PLACEMENT)
    run(job)
    job.settings["output"]["graph"] = "merges.parquet"
    job.settings["segment"]["floor"] = 0.5
    assert job.run().computed == 2
    assert min(parquet.read_table(job.folder / "merges.parquet")["score"].to_pylist()) > 0.5
    job.settings["segment"]["floor"] = 0.2
    assert job.run().computed == 1
    u, v, score = map(np.array, parquet.read_table(job.folder / "merges.parquet").columns)

    fragments = expected(job.raw, inside, **SETTINGS | {"threshold": 1}).astype(int)
    for threshold in (0.2, 0.4, 0.5, 0.6, 0.8):
        chosen = score > threshold
        objects = connected(fragments.max(), u[chosen] - 1, v[chosen] - 1)
        wanted = expected(job.raw, inside, **SETTINGS | {"threshold": threshold})
        np.testing.assert_array_equal(np.append(0, objects)[fragments], wanted)
        assert chosen.sum() == fragments.max() - wanted.max()
    along = (np.moveaxis(fragments, axis, 0) for axis in range(3))
    touching = {pair for each in along for pair in zip(each[:-1].flat, each[1:].flat, strict=True)}
    assert set(zip(u, v, strict=True)) < touching
    assert job.cli("verify", "--all").code == 0
    job.settings["segment"], job.settings["input"]["channels"] = {"method": "components"}, [0]
    assert "only for `method: agglomerate`" in job.cli("plan", "--overwrite").err


def test_the_plan_finds_tissue_that_fills_a_fiftieth_of_a_teravoxel(job):
    (job.folder / "tissue.py").write_text(
        "import numpy as np\n"
        "class Tissue:\n"
        "    shape, dtype = (10_000,) * 3, np.dtype('u1')\n"
        "    def __getitem__(self, box):\n"
        "        values = np.zeros([part.stop - part.start for part in box], 'u1')\n"
        "        values[::8, ::8, ::8] = 1000 < box[0].start < 3000 and box[1].start < 1000\n"
        "        return values * 255\n"
    )
    as_segment_job(job, job.raw, method="components", memory="100MB")
    job.settings |= {"input": {"factory": "tissue.py:Tissue", "axes": "zyx"}}
    job.settings["blocks"]["shape"] = [104, 104, 104]
    (note,) = (n for n in json.loads(job.cli("plan", "--json").out)["notes"] if "merge" in n)
    ends = re.search(r"needs about .*? \((.*?) to (.*?)\)", note).groups()
    low, high = map(parse_bytes, ends)
    assert 0 < low < 1e12 / 50 / 8**3 * 70 < high < 1e10  # 70 bytes to sort each object
