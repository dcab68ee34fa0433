"""Nets that others wrote, as they come from PyPI."""

import pkgutil

import numpy as np
import pytest
import torch

import blockpredict
from tests.jobs import noise
from tests.models.cases import Case, assert_planned, limit_tiles, prepare, valid, whole_pass
from tests.nets import seeded

pytestmark = pytest.mark.slow

WIDTHS = {
    "UNet": {"channels": [2, 4, 4], "strides": [2, 2], "num_res_units": 2},
    "BasicUNet": {"features": [2] * 6},
    "SegResNet": {"init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]},
}


def use(job, factory, args):
    """Return the net whose checkpoint the job is to load."""
    net = seeded(lambda: pkgutil.resolve_name(factory)(**args))
    torch.save({"state_dict": net.state_dict()}, job.folder / "checkpoint.pt")
    job.settings["model"] = {"factory": factory, "args": args, "weights": "checkpoint.pt"}
    return net


def use_monai(job, name, ndim, **args):
    args |= {"spatial_dims": ndim, "in_channels": 1, "out_channels": 2, **WIDTHS[name]}
    return use(job, f"monai.networks.nets:{name}", args)


def assert_close(stored, expected):
    np.testing.assert_allclose(stored, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "ndim", "step", "shape"),
    [
        ("UNet", 3, 4, (9, 21, 150)),
        ("BasicUNet", 2, 16, (1, 40, 650)),
        ("SegResNet", 3, 2, (5, 9, 110)),
    ],
)
def test_monai_nets_with_batch_norm_are_exact(job, monkeypatch, name, ndim, step, shape):
    case = Case(0, step, ndim=ndim, shape=shape)
    raws = prepare(job, case)
    net = use_monai(job, name, ndim, norm="batch")
    limit_tiles(monkeypatch, job.raw.size // 2)
    plan = blockpredict.plan(job.config)
    assert (plan.exact, plan.step[-1]) == (True, step)
    assert 4 * plan.context[-1] < shape[-1]
    job.run()
    assert_close(job.stored(), whole_pass(net, raws, case))


@pytest.mark.parametrize(
    ("name", "layer"),
    [("UNet", "InstanceNorm3d"), ("BasicUNet", "InstanceNorm3d"), ("SegResNet", "GroupNorm")],
)
def test_monai_nets_as_they_come_equal_its_sliding_window(job, name, layer):
    from monai.inferers import sliding_window_inference

    job.set_raw(noise((20, 40, 50)))
    net, window = use_monai(job, name, 3), [32, 32, 32]
    job.settings["model"] |= {"input_shape": window, "overlap": 0.25}
    job.settings["blocks"]["shape"] = [20, 40, 26]
    assert layer in blockpredict.plan(job.config).why_inexact[0]
    job.run()
    volume = torch.from_numpy(job.raw / 255).float()[None, None]
    with torch.no_grad():
        expected = sliding_window_inference(volume, window, 1, net, 0.25, "gaussian")
    assert_close(job.stored(), expected[0].numpy())


@pytest.mark.filterwarnings("ignore:Output shape")
@pytest.mark.parametrize(
    ("factors", "crop", "step"),
    [([[1, 2, 2]], (6, 8, 8), (1, 2, 2)), ([[1, 2, 2], [1, 2, 2]], (10, 20, 20), (1, 4, 4))],
)
def test_a_valid_unet_of_the_funlib_family(job, monkeypatch, factors, crop, step):
    args = {"dims": 3, "in_channels": 1, "num_fmaps": 3, "fmap_inc_factor": 1}
    net = use(job, "tems:UNet.funlib_api", args | {"downsample_factors": factors})
    case = valid(crop, step, ndim=3, shape=(5, 30, 37))
    raws = prepare(job, case)
    limit_tiles(monkeypatch, 50_000)
    assert_planned(job, case)
    job.run()
    expected = whole_pass(net, raws, case)
    assert expected.std() > 0.03
    assert_close(job.stored(), expected)
