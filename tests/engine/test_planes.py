"""`model.planes` gives the mean of a 2D model's passes over the sections along each axis."""

import json

import numpy as np
import pytest
import torch
from funlib.geometry import Roi
from torch import nn

from blockpredict.config.loading import load_config
from blockpredict.engine import memory
from blockpredict.errors import ConfigError
from tests import nets
from tests.engine.test_flips import collect_sweep_failures, mean_of_mirrors
from tests.jobs import blocks_seeing, draft_of, noise, write_volume
from tests.many_jobs.test_running import chain
from tests.reference import whole_pass

ACROSS = {"yx": 0, "zx": 1, "zy": 2}


def flat_net(upsample=True, inputs=1):
    """It crops 2 and 3 on each side, and has a step of 2 and 3."""
    last = nn.ConvTranspose2d(3, 2, (2, 3), (2, 3)) if upsample else nn.Identity()
    net = nn.Sequential(nn.Conv2d(inputs, 3, (5, 7)), nn.MaxPool2d((2, 3)), last)
    random = torch.Generator().manual_seed(0)
    for weight in net.parameters():
        weight.data = torch.randn(weight.shape, generator=random) / 3
    return net


def mean_of_planes(raw, planes, flips="", pad="zeros", net=None):
    net = net or flat_net()

    def predict(sections):
        def by_section(x):
            return torch.sigmoid(net(x[0].movedim(1, 0))).movedim(0, 1)[None]

        return whole_pass(by_section, sections, (0, 2, 3), (1, 2, 3), pad)

    turned = {ACROSS[name]: np.moveaxis(raw, ACROSS[name], 0) for name in planes}
    results = {axis: mean_of_mirrors(predict, own, flips) for axis, own in turned.items()}
    return np.mean([np.moveaxis(own, 1, 1 + axis) for axis, own in results.items()], 0)


def use_planes(job, shape, planes, **settings):
    job.set_raw(noise(shape))
    job.settings["model"] = {"factory": f"{__file__}:flat_net", "planes": planes, **settings}
    job.settings["model"]["activation"] = "sigmoid"
    job.settings["model"].setdefault("vectors", {})  # a random kernel may look like a derivative


@pytest.mark.parametrize("seed", range(8))
def test_any_volume_roi_mask_block_and_tile_gives_the_mean_of_whole_passes(job, monkeypatch, seed):
    random = np.random.default_rng(seed)
    shape, planes = random.integers(5, 14, 3), [list(ACROSS), ["zy"], ["zx", "yx"]][seed % 3]
    flips, pad = ["", "", "x", "yx"][seed % 4], ["zeros", "reflect"][seed // 4]
    use_planes(job, shape, planes, flips=list(flips), sweep=seed not in (2, 3, 5))
    job.settings["input"]["pad"] = pad
    expected = mean_of_planes(job.raw, planes, flips, pad)
    begin = random.integers(0, 4, 3)
    size = (shape - begin - 1).tolist()
    job.settings["roi"] = {"offset": begin.tolist(), "shape": size, "units": "voxels"}
    job.settings["blocks"] = {"shape": random.integers(4, 9, 3).tolist()} if seed else {}
    if seed % 2:
        mask = random.random(shape) < 0.1
        place = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}
        job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask.astype("u1"), **place)
        expected *= mask
    monkeypatch.setattr(memory, "most_tile_voxels", lambda *_: 300 * (1 + seed))

    notes = collect_sweep_failures(monkeypatch)
    job.run()

    assert not notes
    np.testing.assert_allclose(job.stored(), expected[:, *map(slice, begin, shape - 1)], atol=1e-5)


def test_blended_tiles_on_a_plane_equal_those_on_the_transposed_volume(job):
    use_planes(job, (11, 13, 3), ["zy"], input_shape=[10, 12], overlap=0.4, flips=["x"])
    job.run()
    on_plane = job.stored()
    job.set_raw(np.moveaxis(job.raw, 2, 0).copy())
    del job.settings["model"]["planes"]
    job.run(overwrite=True)
    np.testing.assert_allclose(np.moveaxis(on_plane, 3, 1), job.stored(), atol=1e-5)


def test_redo_and_chains_know_of_the_context_along_z(job):
    use_planes(job, (20, 4, 4), list(ACROSS))
    job.settings["roi"] = {"offset": [8, 0, 0], "shape": [2, 4, 4], "units": "voxels"}
    config = load_config(job.config)
    plan = draft_of(config)
    seeing = [blocks_seeing(plan, Roi((z, 0, 0), (1, 1, 1))).any() for z in range(20)]
    assert np.flatnonzero(seeing).tolist() == list(range(6, 12))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"factory": f"{nets.__file__}:unet"}, "the model is 3D"),
        ({"args": {"upsample": False}}, "another voxel size"),
        ({"neighborhood": [[0, 1]]}, "affinities"),
    ],
)
def test_a_model_whose_planes_cannot_be_averaged_is_refused(job, settings, message):
    use_planes(job, (6, 6, 6), list(ACROSS), **settings)
    with pytest.raises(ConfigError, match=message):
        job.run()


def test_an_ensemble_with_flips_on_planes_is_counted_redone_and_verified(job, monkeypatch):
    use_planes(job, (9, 8, 7), list(ACROSS), flips=["x"])
    members = [flat_net(), flat_net()]
    members[1][0].weight.data.neg_()
    job.settings["model"]["weights"] = [str(job.folder / f"{n}.pt") for n in range(2)]
    for net, path in zip(members, job.settings["model"]["weights"], strict=True):
        torch.save(net.state_dict(), path)
    job.settings["blocks"]["shape"] = [3, 8, 7]
    text = " ".join(job.cli("plan").text.split())
    assert "12 for each voxel, averaged: planes yx, zx, zy; 2 mirror images along x" in text
    assert "stretched sections" in text
    job.run()
    job.raw[3] ^= 128
    job.set_raw(job.raw)
    assert job.cli("run", "--serial", "--redo", "3:4,0:8,0:7").code == 0
    expected = np.mean([mean_of_planes(job.raw, ACROSS, "x", net=net) for net in members], 0)
    np.testing.assert_allclose(job.stored(), expected, atol=1e-5)
    monkeypatch.chdir(job.folder)
    monkeypatch.setattr("blockpredict.tasks.predict.tune._LEAST_SECONDS", 1e-9)
    for command in (["verify", "--sample", 2], ["preview"], ["tune", "--no-compile"]):
        reply = job.cli(*command)
        assert reply.code == 0, reply.text


@pytest.mark.parametrize("grid", ["model", "input"])
def test_the_planes_are_those_of_the_resampled_volume(job, grid):
    use_planes(job, (4, 7, 8), list(ACROSS), flips=["y"], voxel_size=[20, 4, 4])
    job.settings["input"]["resample"] = "nearest"
    job.settings["output"]["grid"] = grid
    job.settings["blocks"]["shape"] = [3, 4, 5]
    job.run()
    expected = mean_of_planes(job.raw.repeat(2, 0), ACROSS, "y")
    if grid == "input":
        expected = (expected[:, ::2] + expected[:, 1::2]) / 2
    np.testing.assert_allclose(job.stored(), expected, atol=1e-5)
    assert json.loads(job.cli("plan", "--json").out)["passes"] == 6


@pytest.mark.parametrize("tiles", [{"flips": ["x"]}, {"input_shape": [10, 12], "overlap": 0.25}])
def test_a_chain_on_a_roi_equals_the_chain_on_the_whole_volume(job, tiles):
    second = {"factory": f"{__file__}:flat_net", "args": {"inputs": 2}, "planes": ["zx", "zy"]}
    chain(job, second | tiles, {"offset": [41, 7, 5], "shape": [3, 4, 3], "units": "voxels"})
    job.set_raw(noise((83, 17, 13)))
    part = job.run()[1][0].array[:]
    assert len(job.stored(job.folder / "out.zarr/early")[0]) < 83
    del job.settings["roi"]
    whole = job.run(overwrite=True)[1][0].array[:]
    np.testing.assert_allclose(part, whole[:, 41:44, 7:11, 5:8], atol=1e-5)
