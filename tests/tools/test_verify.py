import shutil

import numpy as np
import pytest
import torch
import zarr

from blockpredict.engine import slabs
from blockpredict.engine.encoding import encode
from tests import nets
from tests.jobs import files_in, noise, write_volume
from tests.tools.models import model

EVERY_BLOCK = ("--sample", 100)


@pytest.fixture
def job(job):
    """In 4 blocks."""
    job.set_raw(noise((6, 20, 24)))
    return job


def with_mask(job):
    mask = np.zeros(job.raw.shape, np.uint8)
    mask[1:5, 3:14, 5:20] = 1
    placing = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr/mask", mask, **placing)


def with_weights(job, seeds):
    paths = [str(job.folder / f"{seed}.pt") for seed in seeds]
    for seed, path in zip(seeds, paths, strict=True):
        torch.save(nets.unet(seed=seed).state_dict(), path)
    job.settings["model"]["weights"] = paths


SOUND_JOBS = {
    "float32": ({}, {}),
    "bfloat16 to uint16": (
        {"precision": "bfloat16", "activation": "tanh"},
        {"dtype": "uint16", "range": [0, 1]},
    ),
    "float16": ({"precision": "float16"}, {"dtype": "float16"}),
    "tiny probabilities": (model("steep") | {"precision": "bfloat16"}, {}),
    "a masked, reversed range that clips": ({}, {"dtype": "uint8", "range": [0.2, -0.1]}),
    "a masked argmax": ({"precision": "bfloat16"}, {"argmax": True}),
    "an ensemble": ({"activation": "softmax"}, {"dtype": "uint8", "layout": "ome", "levels": 2}),
    "fixed tiles": (model("normalised") | {"input_shape": [12, 20, 20]}, {}),
    "blended": (model("normalised") | {"input_shape": [4, 12, 12], "overlap": 0.25}, {}),
}


@pytest.mark.parametrize("name", SOUND_JOBS)
def test_no_false_alarm(job, name):
    job.settings["model"] |= SOUND_JOBS[name][0]
    job.settings["output"] |= SOUND_JOBS[name][1]
    if "masked" in name:
        with_mask(job)
    if name == "an ensemble":
        with_weights(job, (1, 2))
    job.run()
    before = files_in(job.folder)
    reply = job.cli("verify", "--all", *EVERY_BLOCK)
    assert reply.code == 0, reply.text
    assert f"{2 if 'masked' in name else 4} block(s) against the model" in reply.out
    assert files_in(job.folder) == before


@pytest.mark.parametrize("output", [{}, {"dtype": "uint8", "range": [-2, 2]}, {"argmax": True}])
def test_a_worker_that_computed_wrongly_is_found_by_the_model_alone(job, monkeypatch, output):
    def with_a_seam(values, *others):
        return encode(torch.cat([values[..., :-1], -values[..., -1:]], -1), *others)

    job.settings["output"] |= output
    with monkeypatch.context() as patch:
        patch.setattr(slabs, "encode", with_a_seam)
        job.run()
    assert job.cli("verify", "--all", "--sample", 0).code == 0
    reply = job.cli("verify", *EVERY_BLOCK)
    assert reply.code == 1
    assert "4 block(s) are damaged" in reply.out
    assert ("another class" if "argmax" in output else "is off by up to") in reply.out


def test_a_block_of_many_windows_is_recomputed_in_the_middle_of_its_mask(job, monkeypatch):
    job.set_raw(noise((6, 20, 700)))
    mask = np.zeros(job.raw.shape, np.uint8)
    mask[:, :, 600:690] = 1
    placing = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr/mask", mask, **placing)
    job.settings["model"] |= SOUND_JOBS["blended"][0]
    job.settings["blocks"]["shape"] = list(job.raw.shape)
    with monkeypatch.context() as patch:
        patch.setattr(slabs, "encode", lambda values, *others: encode(values + 1, *others))
        job.run()
    assert "in 7,680 of 7,680 voxels" in job.cli("verify").out


def alter_one_voxel(array, _):
    opened = zarr.open_array(array, mode="r+")
    opened[0, 2, 17, 20] = np.nextafter(opened[0, 2, 17, 20], np.float32(9))


DAMAGE = {
    "deleted": lambda _, file: file.unlink(),
    "truncated": lambda _, file: file.write_bytes(file.read_bytes()[:40]),
    "emptied": lambda _, file: file.write_bytes(b""),
    "altered": alter_one_voxel,
}


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_and_repaired_with_the_pyramid_above_it(job, damage, shard):
    job.settings["model"] = model("linear", gains=[1.0, 2.0])
    job.settings["output"] |= {"layout": "ome", "levels": 2, "shard": shard, "chunks": [6, 8, 8]}
    job.run()
    levels = [job.output / "s0", job.output / "s1"]
    whole = [job.stored(level) for level in levels]
    DAMAGE[damage](levels[0], levels[0] / ("c/0/0/1/1" if shard else "0/0/2/2"))

    reply = job.cli("verify", *EVERY_BLOCK)
    assert reply.code == 1
    assert "block 3 (z 0:6, y 16:20, x 16:24)" in reply.out
    assert "1 block(s) are damaged" in reply.out
    assert job.status()["complete"] == (damage != "deleted")

    assert job.cli("verify", "--all", "--sample", 0, "--repair").code == 1
    assert [level["done"] for level in job.status()["levels"]] == [3, 0]
    assert not zarr.open_group(job.output, mode="r").attrs["blockpredict"]["complete"]
    assert job.run().computed == 2
    for level, values in zip(levels, whole, strict=True):
        np.testing.assert_array_equal(job.stored(level), values)
    assert job.cli("verify", "--all", "--sample", 0).code == 0


def test_damage_to_the_pyramid_alone_redoes_only_that(job):
    job.settings["model"] = model("linear")
    job.settings["output"] |= {"layout": "ome", "levels": 2}
    job.run()
    (job.output / "s1/0/0/0/0").unlink()
    assert "block 0 of level s1" in job.cli("verify", "--all", "--repair").out
    assert job.run().computed == 1
    assert job.stored(job.output / "s1").any()


def test_checksums_need_neither_model_nor_input_nor_the_first_path(job):
    with_weights(job, [1])
    job.run()
    (job.folder / "1.pt").unlink()
    shutil.rmtree(job.input)
    job.output = job.output.rename(job.output.with_name("moved"))
    job.settings["output"]["path"] = str(job.output)
    assert job.cli("verify").code == 2
    reply = job.cli("verify", "--all")
    assert reply.code == 0
    assert "No block was checked against the model" in reply.out
    (job.output / "0/0/0/0").unlink()
    assert job.cli("verify", "--all").code == 1


def test_other_weights_are_a_refusal_and_not_damage(job):
    with_weights(job, [1])
    job.run()
    torch.save(nets.unet(seed=2).state_dict(), job.folder / "1.pt")
    assert job.cli("verify", "--repair").code == 2
    reply = job.cli("verify", "--all", "--repair")
    assert reply.code == 1
    assert "weights" in reply.out and "Damaged" not in reply.out
    assert (job.status()["stale"], job.status()["done"]) == (True, 4)


def test_an_edited_input_is_out_of_date_and_not_damage(job):
    job.settings["model"] = model("linear")
    job.run()
    zarr.open_array(job.input, mode="r+")[0, 0, 0] ^= 1
    reply = job.cli("verify", "--repair", *EVERY_BLOCK)
    assert reply.code == 1
    assert "changed under 1 block(s)" in reply.out and "--redo changed" in reply.out
    assert "Damaged" not in reply.out
    assert job.run(redo="changed").computed == 1
    assert job.cli("verify").code == 0


def test_the_sample_finds_an_edit_that_is_not_searched_for(job):
    job.settings["model"] = model("linear")
    job.settings["input"]["assume_unchanged"] = True
    job.run()
    zarr.open_array(job.input, mode="r+")[0, 0, 0] ^= 1
    assert job.status()["complete"]
    reply = job.cli("verify", "--repair", *EVERY_BLOCK)
    assert "block 0 (z 0:6, y 0:16, x 0:16): its input has changed" in reply.out
    assert job.run().computed == 1


def test_a_lost_array_fails_and_is_left_to_run(job):
    job.settings["model"] = model("linear")
    job.settings["output"] |= {"layout": "ome", "levels": 2}
    job.run()
    shutil.rmtree(job.output / "s1")
    reply = job.cli("verify", "--all", "--repair")
    assert reply.code == 1
    assert "block 0 of level s1" in reply.out
    assert job.run().computed == 1


def test_so_does_a_lost_output(job):
    job.settings["model"] = model("linear")
    job.settings["output"] = [{"path": str(job.output)}, {"path": f"{job.output}2"}]
    job.run()
    shutil.rmtree(f"{job.output}2")
    reply = job.cli("verify", "--all", "--repair")
    assert (reply.code, "An output is missing" in reply.out) == (1, True)
    assert job.run().computed == 4


def test_a_login_node_needs_neither_the_workers_device_nor_a_compiler(job, monkeypatch):
    job.settings["model"] = model("linear")
    job.run()
    job.settings["workers"] = {"launcher": "slurm", "device": "cuda"}
    plan = job.run_folder / "plan.json"
    plan.write_text(plan.read_text().replace('"compile": false', '"compile": true'))
    monkeypatch.delattr(torch, "compile")
    assert job.cli("verify").code == 0


def test_an_unfinished_run_is_not_called_whole(job):
    job.settings["model"] = model("linear")
    assert "nothing to verify" in job.cli("verify").err
    job.run()
    (job.output / "0/0/0/0").unlink()
    job.cli("verify", "--all", "--repair")
    reply = job.cli("verify", "--all")
    assert reply.code == 1
    assert "1 block(s) are left" in reply.out
    assert job.cli("verify", "--sample", 0).code == 2


def test_repair_alone_fixes_what_an_earlier_verify_found(job):
    job.run()
    for chunk in sorted(job.output.glob("0/*/*/*"))[::2]:
        chunk.write_bytes(b"")
    assert job.cli("verify", "--all", "--sample", 0).code == 1
    assert "2 damaged block(s)" in job.cli("verify", "--repair", "--sample", 1).out
    assert job.run().computed == 2
    job.assert_exact()
