"""An output at `precomputed://`."""

import json
import math
import os
import shutil

import numpy as np
import pytest
import tensorstore as ts
import zarr
from funlib.geometry import Roi
from scipy import ndimage

from blockpredict.cli import invoke
from blockpredict.config import VolumeConfig
from blockpredict.config.loading import load_config
from blockpredict.errors import ConfigError, OutputError, UnfinishedInputError
from blockpredict.formats.precomputed.info import file_shape, info_of
from blockpredict.formats.precomputed.scale import Scale
from blockpredict.jobs.drafts import Drafts
from blockpredict.outputs.arrays import OutputArray
from blockpredict.storage.folder import Folder
from blockpredict.tasks.task import sources_of
from blockpredict.volumes.opening import open_volume
from tests.jobs import files_in, noise, write_volume
from tests.outputs.shades import assert_close, shades, use


@pytest.fixture
def volume(job):
    job.set_raw(noise((5, 20, 37)), offset=[80, 8, -24])
    job.settings["blocks"]["shape"] = [5, 20, 16]
    use(job, path="precomputed://result", chunks=[5, 10, 8])
    return job.folder / "result"


def scale(volume, level=0):
    spec = {"driver": "neuroglancer_precomputed", "kvstore": f"file://{volume}/"}
    return ts.open(spec | {"scale_index": level}).result()


def assert_exact(job, volume):
    assert_close(scale(volume).read().result().T, shades(job.raw))


def test_each_level_has_its_voxels_and_its_place(job, volume):
    use(job, levels=2)
    output = job.run()[0]
    assert output.path == str(volume)
    assert_close(output.array[-1, ..., 30:99], shades(job.raw)[-1, ..., 30:])
    assert_close(output.as_funlib()[:], shades(job.raw))
    assert [each.name for each in job.folder.glob("result*")] == ["result"]
    assert_exact(job, volume)
    coarse = shades(job.raw)[..., :36].reshape(3, 5, 10, 2, 18, 2).mean((3, 5))
    assert_close(scale(volume, 1).read().result().T[..., :18], coarse)
    scales = json.loads((volume / "info").read_text())["scales"]
    assert [each["resolution"] for each in scales] == [[4, 4, 40], [8, 8, 40]]
    assert [each["voxel_offset"] for each in scales] == [[-6, 2, 2], [-3, 1, 2]]
    raw = np.fromfile(volume / "s0/-6-2_2-12_2-7", "<f4").reshape(3, 5, 10, 8)
    assert_close(raw, shades(job.raw)[:, :, :10, :8])
    assert job.status()["complete"]
    assert job.run().computed == 0
    assert invoke(["status", str(volume)]) == invoke(["verify", f"precomputed://{volume}"]) == 0


def test_labels_of_an_image_in_micrometres(job, volume):
    job.set_raw(noise((20, 37)), resolution=[0.5, 0.5], offset=[0, 1], units=["um"] * 2)
    del job.settings["blocks"], job.settings["output"]["chunks"]
    use(job, argmax=True)
    job.run()
    np.testing.assert_array_equal(scale(volume).read().result().T[0, 0], shades(job.raw).argmax(0))
    info = json.loads((volume / "info").read_text())
    assert (info["type"], info["scales"][0]["resolution"][:2]) == ("segmentation", [500, 500])


@pytest.mark.parametrize(("lost", "blocks"), [("info", 0), ("s0", 3), ("", 3)])
def test_what_was_deleted_is_made_again(job, volume, lost, blocks):
    job.run()
    (volume / lost).unlink() if lost == "info" else shutil.rmtree(volume / lost)
    assert not job.status()["complete"]
    assert job.run().computed == blocks
    assert_exact(job, volume)


@pytest.mark.parametrize(("shard", "file"), [(False, "10-18_12-22_2-7"), (True, "1.shard")])
def test_a_lost_file_is_made_again_with_its_block_alone(job, volume, shard, file):
    use(job, shard=shard)
    job.run()
    (volume / "s0" / file).unlink()
    assert not job.status()["complete"]
    assert job.run().computed == 1
    assert_exact(job, volume)


def test_a_block_that_the_mask_comes_to_leave_out_is_set_to_zero(job, volume):
    mask, placement = (
        np.ones(job.raw.shape, np.uint8),
        {"resolution": [40, 4, 4], "offset": [80, 8, -24]},
    )
    job.settings["mask"] = write_volume(job.folder / "m.zarr/m", mask, **placement)
    job.run()
    mask[..., 32:] = 0
    write_volume(job.folder / "m.zarr/m", mask, **placement)
    assert job.run(redo="mask").computed == 1
    assert_close(scale(volume).read().result().T, shades(job.raw) * mask)


def test_a_dumped_config_is_the_same_job(job, volume):
    config = load_config(job.config)
    output = config.output[0]
    assert (output.path, output.format) == (str(volume), "precomputed")
    assert output.blocks_path == output.path
    assert load_config(config.model_dump(mode="json")) == load_config(config) == config


@pytest.mark.parametrize(("shard", "file"), [(False, "26-31_2-12_2-7"), (True, "2.shard")])
def test_redo_and_verify_reach_the_volume(job, volume, shard, file):
    use(job, shard=shard)
    job.run()
    job.raw[:, :, :4] = 7
    job.set_raw(job.raw, offset=[80, 8, -24])
    assert job.cli("run", "--serial", "--redo", "0:5,0:20,0:4").code == 0
    assert_exact(job, volume)
    assert job.cli("verify", "--all", "--sample", "0").code == 0
    (volume / "s0" / file).write_bytes(b"torn, at the edge")
    assert job.cli("verify", "--all", "--sample", "0", "--repair").code != 0
    job.run()
    assert_exact(job, volume)


def test_only_our_own_volume_is_replaced_and_only_with_overwrite(job, volume):
    use(job, levels=2)
    job.run()
    (volume / "info").write_text('{"mesh": "mesh"}')
    with pytest.raises(OutputError, match="was edited"):
        job.run()
    use(job, levels=1)
    job.run(overwrite=True)
    assert_exact(job, volume)
    assert not (volume / "s1").exists()
    (volume / ".blockpredict.run.json").unlink()
    before = files_in(volume)
    with pytest.raises(OutputError, match="left alone"):
        job.run(overwrite=True)
    assert files_in(volume) == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dtype": "float16"}, "format lacks"),
        ({"levels": 3}, "whole voxels"),
        ({"path": "precomputed://https://127.0.0.1/a"}, "only to a folder"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(job, volume, settings, cause):
    use(job, **settings)
    with pytest.raises(ConfigError, match=cause):
        job.run()
    assert not list(job.folder.glob("result*"))


def test_a_time_series_is_refused(job, volume):
    job.set_raw(noise((2, 1, 5, 20, 37)))
    job.settings["input"] |= {"axes": "tczyx", "time": "all"}
    with pytest.raises(ConfigError, match="time axis"):
        job.run()


def test_a_stopped_run_has_no_info_and_resumes(job, volume, monkeypatch):
    job.run()
    job.raw[:] = job.raw[::-1].copy()
    job.set_raw(job.raw, offset=[80, 8, -24])
    write = Scale.write

    def fill_the_disk(self, array, piece, values):
        if piece.begin[2] == 32:
            raise ValueError("No space left on device")
        return write(self, array, piece, values)

    with monkeypatch.context() as patch:
        patch.setattr(Scale, "write", fill_the_disk)
        assert "Free some space" in job.cli("run", "--serial", "--redo", "0:5,0:20,0:37").text
    assert not (volume / "info").exists()
    assert not job.status()["complete"]
    with pytest.raises(UnfinishedInputError):
        open_volume(VolumeConfig(path=str(volume)), "input")
    assert job.run().computed < 3
    assert_exact(job, volume)


def test_blocks_outside_the_mask_are_zeros_and_have_files(job, volume):
    mask = np.ones(job.raw.shape, np.uint8)
    mask[..., 16:] = 0
    placement = {"resolution": [40, 4, 4], "offset": [80, 8, -24]}
    job.settings["mask"] = write_volume(job.folder / "m.zarr/m", mask, **placement)
    job.run()
    assert_close(scale(volume).read().result().T, shades(job.raw) * mask)
    assert len(list((volume / "s0").iterdir())) == 2 * 5
    (volume / "s0/26-31_2-12_2-7").unlink()
    assert job.run().computed == 1
    write_volume(job.folder / "m.zarr/m", np.ones_like(mask), **placement)
    assert job.run(redo="mask").computed == 2
    assert_exact(job, volume)


def test_it_overlays_its_input_when_it_is_read_back(job, volume):
    job.settings["roi"] = {"offset": [1, 4, 8], "shape": [3, 12, 20], "units": "voxels"}
    job.run()
    (volume / "s0/2-10_6-16_3-6_0a1b.__lock").write_bytes(b"of a killed worker")
    back = open_volume(VolumeConfig(path=f"precomputed://{volume}"), "input")
    assert (back.info.voxel_size, back.info.offset) == ((40, 4, 4), (120, 24, 8))
    assert_close(back.read(Roi((0, 0, 0), (3, 12, 20))), shades(job.raw)[:, 1:4, 4:16, 8:28])


def test_the_cache_does_not_vouch_for_a_deleted_volume(job, volume):
    job.settings["for_each"] = {"name": ["a"]}
    use(job, path="precomputed://results/{name}")
    for _ in range(2):
        assert job.cli("run", "--serial").code == 0
        assert_exact(job, job.folder / "results/a")
        assert list(job.folder.glob("results/a/.blockpredict/.completion.json"))
        shutil.rmtree(job.folder / "results/a")


@pytest.mark.parametrize("path", ["result", "result/s0", "result.precomputed.blockpredict"])
def test_a_step_reads_it_as_it_would_a_zarr_and_follows_its_edits(job, volume, path):
    place = {"resolution": [0.5, 0.5], "offset": [0, 1], "units": ["um"] * 2}
    job.set_raw(noise((20, 37)), **place)
    job.settings["blocks"]["shape"] = [20, 16]
    use(job, channels=[0], chunks=[10, 8], shard=True, dtype="uint8")
    first = {key: job.settings.pop(key) for key in ("input", "output")}
    job.settings["steps"] = {"one": first, "two": {"input": path, "output": "b.zarr/b"}}
    second = job.run()[1][0]
    assert (second.axes, second.offset, second.units) == (("c", "y", "x"), (0, 1), "um")
    job.raw[0, 0] += 100
    job.set_raw(job.raw, **place)
    assert [each.computed for each in job.run(redo="changed")] == [1, 1]
    assert_close(job.stored(job.folder / "b.zarr/b"), shades(job.raw))
    (volume / "s0/2.shard").write_bytes((volume / "s0/2.shard").read_bytes()[:-9])
    shutil.rmtree(job.folder / "b.zarr")
    assert job.cli("run", "--serial").code != 0


def test_the_input_is_never_replaced(job, volume):
    job.run()
    job.settings["input"]["path"] = str(volume)
    with pytest.raises(OutputError, match="overlaps the input"):
        job.run(overwrite=True)
    assert_exact(job, volume)


def cloud_volume(location):
    from cloudvolume import CloudVolume

    return CloudVolume(f"precomputed://{location}", progress=False)


def test_a_sharded_segmentation_in_a_bucket(job, s3, monkeypatch):
    """It is made from a precomputed prediction there, and read as its users would."""
    job.set_raw(noise((8, 32, 48)), offset=[0, 0, 0])
    use(job, path=f"precomputed://{s3}/values", channels=[0], dtype="uint8", shard=True)
    labels = {"path": f"precomputed://{s3}/cells", "shard": True, "chunks": [4, 8, 8], "levels": 2}
    job.settings["blocks"] = {"shape": [8, 16, 32]}
    job.settings["steps"] = {
        "values": {key: job.settings.pop(key) for key in ("model", "input", "output")},
        "cells": {"segment": {"method": "components", "threshold": 0.8}, "output": labels},
    }
    job.settings["steps"]["cells"]["input"] = f"precomputed://{s3}/values"
    for name, step in job.settings["steps"].items():
        step["run_dir"] = name
    assert job.cli("plan").code == 0
    job.run()
    wanted = ndimage.label(job.raw / 255 > 0.8)[0]
    names = {key.decode() for key in Folder(f"{s3}/cells").store.list().result()}
    shards = {f"s0/{n}.shard" for n in range(4)} | {"s1/0.shard"}
    assert names == shards | {"info", ".blockpredict.run.json"}
    from cloudfiles.paths import add_alias

    add_alias("mock", f"s3://{os.environ['AWS_ENDPOINT_URL']}")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "testing")
    address = f"{s3}/cells".replace("s3://", "mock://")
    theirs = cloud_volume(address)
    assert theirs.encoding == "compressed_segmentation"
    np.testing.assert_array_equal(theirs[:].T[0], wanted)
    assert invoke(["verify", labels["path"], "--all"]) == 0

    Folder(f"{s3}/cells").delete("s0/1.shard")
    assert job.cli("verify", "--all", "--repair").code != 0
    assert Folder(f"{s3}/cells").read("info") is None
    assert [each.computed for each in job.run()] == [0, 2]
    np.testing.assert_array_equal(cloud_volume(address)[:].T[0], wanted)

    labels["levels"] = 1
    job.run(overwrite=True)
    assert {key.decode() for key in Folder(f"{s3}/cells").store.list().result()} < names


@pytest.mark.parametrize("seed", range(8))
def test_each_shard_is_in_one_slab_under_the_name_that_tensorstore_gives_it(job, volume, seed):
    use(job, shard=True, argmax=True)
    random = np.random.default_rng(seed)
    chunks = tuple(random.integers(1, 4, 3).tolist())
    block = tuple((random.choice([1, 2, 4, 4, 6, 8], 3) * chunks).tolist())
    shape = tuple(random.integers(1, 20, 3).tolist())
    plan = Drafts(sources_of(load_config(job.config))).outline
    output = plan.outputs[0].model_copy(update={"chunks": chunks, "dtype": "uint64"})
    layout = {"block_shape": block, "slab_axis": 0, "slab_rows": 4 * chunks[0]}
    levels = (plan.levels[0].model_copy(update={"shape": shape}),)
    plan = plan.model_copy(update=layout | {"outputs": (output,), "levels": levels})
    array = OutputArray(plan, output, 0)
    files, labels = array.chunks.files, random.integers(2**64, size=(1, *shape), dtype=np.uint64)
    labels[..., shape[2] // 3 :] = 0
    seen = set()
    for index in range(len(plan.grid())):
        assert files.blocks_lacking_files([], [])[0] == index
        for slab in plan.slabs(plan.grid().roi(index)):
            array.write(slab, labels[:, *slab.to_slices()])
            own = set(files.file_names(slab, 0))
            assert own == {file.name for file in (volume / "s0").iterdir()} - seen
            seen |= own
    (volume / "info").write_text(json.dumps(info_of(plan, output)))
    np.testing.assert_array_equal(cloud_volume(f"file://{volume}")[:].T, labels)


@pytest.mark.parametrize("chunks", [None, [32, 64, 64]])
def test_default_blocks_hold_shards_of_many_chunks(job, volume, chunks):
    zarr.create_array(job.folder / "big.zarr", shape=(1001, 2003, 3005), dtype="u1")
    job.settings["input"] = {"path": "big.zarr", "normalize": "none"}
    del job.settings["blocks"]
    use(job, shard=True, argmax=True, chunks=chunks)
    segment = {key: job.settings[key] for key in ("input", "output")}
    segment |= {"segment": {"method": "labels"}, "output": {**segment["output"]}}
    del segment["output"]["argmax"]
    segment["input"] = str(job.folder / "big.zarr")
    for config in (job.config, segment):
        plan = Drafts(sources_of(load_config(config))).outline
        shard, chunk = file_shape(plan, plan.outputs[0], 0), plan.outputs[0].chunks
        assert math.prod(chunk) < 400_000
        assert math.prod(shard) >= 8 * math.prod(chunk)


@pytest.mark.parametrize("is_export", [False, True])
def test_info_names_the_folders_of_an_extra_that_a_finished_job_gains(job, volume, is_export):
    if is_export:  # as an earlier release began it
        (job.folder / "result.precomputed.blockpredict").mkdir()
    del job.settings["model"]
    job.settings["segment"] = {"method": "components", "threshold": 0.995}
    job.run()
    use_meshes = ("run", "--serial", "--set", "output.meshes=true")
    assert job.cli(*use_meshes).code == 0
    info = json.loads((volume / "info").read_text())
    assert all((volume / info[key] / "info").exists() for key in ("mesh", "segment_properties"))
    if not is_export:
        job.run()
        assert "mesh" not in json.loads((volume / "info").read_text())
        job.run(overwrite=True)
        assert not (volume / "mesh").exists()
