"""`output.meshes`, with cells of a few voxels so that small volumes have many levels."""

import json
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import zarr
from scipy import ndimage

from blockpredict.errors import StopRunError
from blockpredict.tasks.segment.meshes import folder, layout, octree
from tests.formats.test_precomputed_output import cloud_volume
from tests.jobs import files_in, noise, write_volume
from tests.tasks.segment.mesh_reading import (
    assert_browser_shows_mesh,
    is_closed,
    public_address,
    read_meshes,
    volume_of,
    wait_for_mesh,
)
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, run
from tests.tools.test_view import page, viewing  # noqa: F401
from tests.volumes.servers import s3  # noqa: F401

BALL, ROD, BOX, DOT = 2**64 - 1, 5 << 40, 3, 4
VOXEL, CORNER = np.array(PLACEMENT["resolution"]), np.array(PLACEMENT["offset"])


@pytest.fixture
def job(job, monkeypatch):
    """Four objects in cells of 2 x 16 x 16, and in four shards."""
    monkeypatch.setattr(layout, "CELL_BITS", 9)
    monkeypatch.setattr(layout, "SMALL_SHARD_VOXELS", 10_000)
    z, y, x = np.indices((10, 48, 64))
    labels = np.zeros(z.shape, np.uint64)
    labels[((z - 5) * 5) ** 2 + (y - 24) ** 2 + (x - 30) ** 2 < 19**2] = BALL
    labels[3, 2, 1:62], labels[6:, 40:, 50:], labels[0, 0, 0] = ROD, BOX, DOT
    as_segment_job(job, labels, method="labels")
    job.settings["output"]["meshes"], job.meshes = "meshes", job.folder / "meshes"
    return job


def assert_on_labels(meshes, labels, corner=CORNER):
    assert sorted(meshes) == np.unique(labels[labels != 0]).tolist()
    for label, levels in meshes.items():
        assert all(map(is_closed, levels))
        voxels = (levels[0][..., ::-1] - corner) / VOXEL
        own = np.argwhere(labels == label)
        box = voxels.min((0, 1)), voxels.max((0, 1))
        np.testing.assert_allclose(box, [own.min(0), own.max(0) + 1], atol=0.5)
        # Each vertex is within a voxel of the object, and of something else.
        near = np.pad(labels == label, 2)
        near = ndimage.maximum_filter(near, 3) & ~ndimage.minimum_filter(near, 3)
        assert near[*(voxels + 2).astype(int).T].all()


def shards_of(job):
    return {file.name: file.read_bytes() for file in job.meshes.glob("*.shard")}


def test_meshes_are_closed_lie_on_their_labels_and_get_coarser(job):
    run(job)
    meshes = read_meshes(job.meshes)
    assert_on_labels(meshes, job.raw)
    counts = [len(level) for level in meshes[BALL]]
    assert len(counts) >= 3 and counts == sorted(counts, reverse=True)
    for level in meshes[BALL]:
        assert volume_of(level) / VOXEL.prod() == pytest.approx((job.raw == BALL).sum(), rel=0.1)
    assert volume_of(meshes[ROD][-1]) / VOXEL.prod() > 61 / 3  # its section is half a voxel's
    dot = meshes[DOT][0].reshape(-1, 3)[:, ::-1]
    np.testing.assert_allclose([dot.min(0), dot.max(0)], [CORNER, CORNER + VOXEL], atol=1e-3)
    listed = json.loads((job.meshes / "segment_properties/info").read_text())["inline"]
    assert listed["ids"] == [str(label) for label in (BALL, BOX, ROD, DOT)]
    assert listed["properties"][0]["values"] == [(job.raw == int(n)).sum() for n in listed["ids"]]


def test_noise_has_no_seams_and_no_byte_depends_on_blocks_or_memory(job):
    write_volume(job.input, noise((7, 33, 35)) // 86, **PLACEMENT)
    run(job)
    meshes, before = read_meshes(job.meshes), shards_of(job)
    assert sorted(meshes) == [1, 2] and all(is_closed(m) for each in meshes.values() for m in each)
    job.settings["blocks"]["shape"], job.settings["segment"]["memory"] = [3, 40, 20], "100kB"
    run(job, "--overwrite")
    assert shards_of(job) == before


def test_a_level_that_would_take_too_much_memory_is_left_out(job, monkeypatch):
    run(job)
    whole = read_meshes(job.meshes)[BALL]
    monkeypatch.setattr(octree, "MOST_TRIANGLES", len(whole[1]) // 3)
    run(job, "--overwrite")
    fewer = read_meshes(job.meshes)[BALL]
    assert 1 < len(fewer) < len(whole) and all(map(np.array_equal, fewer, whole))


def test_a_roi_a_mask_and_microns(job):
    inside = np.ones(job.raw.shape, np.uint8)
    inside[:, :, 32:] = 0
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside, **PLACEMENT)
    write_volume(job.input, job.raw, resolution=[0.04, 0.004, 0.004], units=["um"] * 3)
    zarr.open_array(job.input).attrs["offset"] = (CORNER / 1000).tolist()
    job.settings["roi"] = {"offset": [1, 2, 3], "shape": [8, 40, 60], "units": "voxels"}
    run(job)
    labels = (job.raw * inside)[1:9, 2:42, 3:63]
    assert_on_labels(read_meshes(job.meshes), labels, CORNER + VOXEL * (1, 2, 3))
    assert next(s for s in job.status()["stages"] if s["name"] == "surfaces")["masked"]


def test_they_are_added_later_survive_a_stop_and_follow_an_edit(job, monkeypatch):
    del job.settings["output"]["meshes"]
    run(job)
    job.settings["output"]["meshes"] = "meshes"
    assert not job.status()["complete"]
    with monkeypatch.context() as patch:
        patch.setattr(folder, "sync", Mock(side_effect=StopRunError("Stop.")))
        assert job.cli("run", "--serial").code
    assert not (job.meshes / "info").exists()
    assert job.run().computed == 4 + 1
    # The last voxel of a block is also read by the seven after it.
    job.raw[5, 15, 15] = zarr.open_array(job.input)[5, 15, 15] = 77
    assert job.run(redo=["changed"]).computed == 1 + 8 + 4 + 1
    assert_on_labels(read_meshes(job.meshes), job.raw)
    assert job.cli("verify", "--all").code == 0


def test_what_is_lost_or_damaged_is_made_again(job):
    run(job)
    before = shards_of(job)
    shutil.rmtree(pieces := next(job.run_folder.glob("run-*/surfaces")))
    assert job.run().computed == 0
    (job.meshes / "1.shard").unlink()
    run(job)
    (job.meshes / "2.shard").write_bytes(b"torn")
    (pieces / "0.bin").write_bytes(bytes(1000))
    assert "2.shard" in job.cli("verify", "--all", "--repair").text
    assert "0.bin is missing or damaged" in job.cli("run", "--serial").err
    run(job)
    assert shards_of(job) == before


def test_a_folder_that_was_left_is_not_trusted_and_a_strangers_is_spared(job):
    run(job)
    job.raw[job.raw == ROD] = zarr.open_array(job.input)[3, 2, 1:62] = 9
    run(job, "--redo", "changed", "--set", "output.meshes=other")
    run(job, "--set", "output.meshes=meshes")
    assert 9 in read_meshes(job.meshes)
    job.settings["output"]["path"] = "second.zarr"
    assert "holds the meshes of another run" in job.cli("plan").err
    (job.meshes / ".blockpredict.json").unlink()
    before = files_in(job.meshes)
    assert "left alone" in job.cli("run", "--serial", "--overwrite").err
    assert files_in(job.meshes) == before


@pytest.mark.parametrize(
    ("shape", "override", "words"),
    [
        ((4, 5, 6), "output.meshes=true", "Give them a folder of their own"),
        ((5, 6), "output.meshes=a", "the input is 2D"),
        ((2, 4, 5, 6), "input.time=all", "would need a time axis"),
    ],
)
def test_refusals(job, shape, override, words):
    write_volume(job.input, noise(shape), axes=list("tzyx"[-len(shape) :]))
    del job.settings["blocks"]
    reply = job.cli("plan", "--set", override)
    assert (reply.code, words in reply.err) == (2, True), reply.text


@pytest.mark.slow
def test_view_puts_a_mesh_on_its_voxels(job, page):  # noqa: F811
    with viewing(job) as viewer:
        run(job)
        viewer.refresh()
        with viewer.neuroglancer.txn() as state:
            assert sorted(state.layers[-1].segments) == [BOX, DOT, ROD, BALL]
            state.position = CORNER[::-1] / VOXEL[::-1] + (40, 30, 5)
            state.projection_scale = 60  # 4 pixels for each voxel

        def is_on_voxels(is_drawn):
            wanted = np.pad((job.raw == BALL).any(0), ((0, 12), (0, 16))).repeat(4, 0).repeat(4, 1)
            return (is_drawn != wanted).sum() < 0.04 * wanted.sum()

        wait_for_mesh(page, viewer.neuroglancer, "output affs", BALL, is_on_voxels)


def test_cloudvolume_finds_them_on_the_voxels_of_a_precomputed_volume(job):
    # The format has whole voxels, so labels and meshes both move by half a one.
    zarr.open_array(job.input).attrs["offset"] = (CORNER - VOXEL / 2).tolist()
    job.settings["output"] = {"path": "precomputed://volume"}
    run(job)
    job.settings["output"]["meshes"] = True
    run(job)
    volume = cloud_volume(f"file://{job.folder}/volume")
    assert (volume.voxel_offset * volume.resolution).tolist() == CORNER[::-1].tolist()
    assert_on_labels(meshes := read_meshes(job.folder / "volume/mesh"), job.raw)
    for level, own in enumerate(meshes[BALL]):
        theirs = volume.mesh.get(BALL, lod=level)[BALL]
        np.testing.assert_allclose(theirs.vertices[theirs.faces], own, atol=1e-3)
    assert (job.folder / "volume" / volume.info["segment_properties"] / "info").exists()
    run(job, "--set", "output.meshes=false")
    assert "mesh" not in json.loads((job.folder / "volume/info").read_text())


def test_a_stop_while_they_are_replaced_or_described_leaves_nothing_in_the_way(job, monkeypatch):
    job.settings["output"] = {"path": "precomputed://volume", "meshes": True}
    run(job)
    meshes, unlink = job.folder / "volume/mesh", os.unlink
    before = files_in(meshes).keys()
    (meshes / "info").rename(meshes / ".0a.part")
    run(job)
    assert files_in(meshes).keys() == before

    def stop_after_the_record(path, **options):
        unlink(path, **options)
        if not (meshes / ".blockpredict.json").exists():
            raise StopRunError("Stop.")

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", stop_after_the_record)
        assert job.cli("run", "--serial", "--overwrite").code
    assert not files_in(meshes)
    run(job, "--overwrite")
    assert files_in(meshes).keys() == before


@pytest.mark.slow
def test_neuroglancer_loads_a_mesh_from_a_bucket(job, s3, page):  # noqa: F811
    job.settings["output"] = {"path": f"precomputed://{s3}/volume", "shard": True, "meshes": True}
    job.settings["run_dir"], job.settings["blocks"]["shape"] = "run", job.raw.shape
    run(job)
    assert job.cli("verify", "--all").code == 0
    assert_browser_shows_mesh(page, public_address(f"{s3}/volume"), BALL)
