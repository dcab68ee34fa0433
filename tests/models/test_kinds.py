"""Each kind of local net, in small blocks and tiles, equals one pass over the whole volume."""

import numpy as np
import pytest
import tifffile
import torch
from safetensors.torch import save_file

import blockpredict
from tests.jobs import noise
from tests.models import zoo
from tests.models.cases import (
    LOCAL,
    Case,
    assert_planned,
    from_zoo,
    limit_tiles,
    prepare,
    valid,
    whole_pass,
)

# What a net that takes only some sizes computes, for a volume of any size.
RESTRICTED = {
    "some sizes": (valid(2), lambda net: net.net),
    "one size": (valid(2), lambda net: net.net),
    "frozen crop": (valid(4), lambda net: lambda x: net[0](x)[:, :, 4:-4, 4:-4]),
    "2.5D": (
        valid((2, 1, 1), ndim=3, measured=True, shape=(7, 20, 22)),
        lambda net: lambda x: net.conv(x[0, 0].unfold(0, 5, 1).movedim(3, 1)).movedim(0, 1),
    ),
}
KINDS = {name: (case, lambda net: net) for name, case in LOCAL.items()} | RESTRICTED


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_net_equals_a_whole_volume_pass(job, monkeypatch, name):
    case, unrestricted = KINDS[name]
    raws = prepare(job, case)
    job.settings["model"] = from_zoo(name)
    limit_tiles(monkeypatch, 600 if case.ndim == 2 else 2500)
    assert_planned(job, case)

    (output,) = job.run()

    expected = whole_pass(unrestricted(zoo.build(name)), raws, case)
    assert expected.std() > 0.03
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
    assert output.voxel_size == tuple(np.divide([40, 4, 4], case.in_3d(case.scale, 1)))
    assert output.offset == (80, 8, 12)


@pytest.mark.parametrize("name", ["upsampling", "downsampling", "upsampling, half a voxel"])
def test_an_roi_of_a_rescaling_net_lies_over_its_input(job, name):
    case = LOCAL[name]
    raws = prepare(job, case)
    job.settings["model"] = from_zoo(name)
    job.settings["roi"] = {"offset": [1, 6, 10], "shape": [2, 20, 14], "units": "voxels"}

    (output,) = job.run()

    begin, end = (np.multiply(n, case.in_3d(case.scale, 1)) for n in ([1, 6, 10], [3, 26, 24]))
    place = map(slice, begin.astype(int), end.astype(int))
    expected = whole_pass(zoo.build(name), raws, case)[:, *place]
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
    assert output.offset == (120, 32, 52)


@pytest.mark.parametrize("input_shape", [None, [572, 572]])
def test_the_classic_unet_on_a_multi_page_tiff(job, monkeypatch, input_shape):
    case, raw = valid(92, 16, accepts=(16, 12)), noise((2, 450, 410))
    tifffile.imwrite(job.folder / "stack.tif", raw, photometric="minisblack")
    job.settings["input"] = {"path": "stack.tif", "normalize": {"from": [0, 255], "to": [-1, 1]}}
    job.settings["model"] = from_zoo("classic", input_shape=input_shape)
    job.settings["blocks"]["shape"] = [2, 400, 300]
    limit_tiles(monkeypatch, 572**2)
    assert_planned(job, case)

    job.run()

    net = zoo.build("classic")
    assert net(torch.zeros(1, 1, 572, 572)).shape[2:] == (388, 388)
    expected = whole_pass(net, [raw], case, lambda values: values / 127.5 - 1)
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["valid U-Net", "padded U-Net", "pixel shuffle"])
def test_a_2d_image_gives_channel_y_x(job, name):
    raw = noise((37, 45))
    tifffile.imwrite(job.folder / "image.tif", raw)
    job.settings |= {"input": "image.tif", "model": from_zoo(name), "blocks": {"shape": [21, 17]}}
    job.run()
    expected = whole_pass(zoo.build(name), [raw[None]], LOCAL[name])[:, 0]
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


def test_an_ensemble_is_the_mean_of_its_activated_members(job):
    name, case = "in place", Case(3)
    raws = prepare(job, case)
    nets = [zoo.build(name, seed) for seed in (1, 2, 3)]
    for index, net in enumerate(nets):
        save_file(net.state_dict(), job.folder / f"{index}.safetensors")
    weights = [f"{index}.safetensors" for index in range(3)]
    job.settings["model"] = from_zoo(name, weights=weights, activation="softmax")
    job.run()
    members = [whole_pass(lambda x, net=net: net(x).softmax(1), raws, case) for net in nets]
    np.testing.assert_allclose(job.stored(), np.mean(members, 0), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["batch norm", "ConvNeXt", "view", "bilinear", "pads itself"])
def test_bfloat16_is_used_and_close(job, name):
    raws = prepare(job, LOCAL[name])
    job.settings["model"] = from_zoo(name, precision="bfloat16")
    job.run()
    error = np.abs(job.stored() - whole_pass(zoo.build(name), raws, LOCAL[name])).max()
    assert 1e-4 < error < 0.05


def test_a_view_that_rejects_channels_last_only_on_large_tiles(job):
    def forward(m, x):
        return x.view(-1).view(x.shape) if x.shape[-1] > 9 and not x.is_meta else x

    net = zoo.around(forward).eval()
    blockpredict.predict(net, job.raw, job.output)
    expected = whole_pass(net, [job.raw], Case(2))
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
