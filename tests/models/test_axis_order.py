"""`model.axes` equals the net on the transposed volume."""

import nibabel
import numpy as np
import pytest
import torch

import blockpredict
from blockpredict.errors import RefusedError
from tests import nets
from tests.models.loaders.exports import save_exported, save_onnx
from tests.reference import whole_pass

# It pools along the last two of its own axes. The order is not its own inverse.
AXES, THERE, BACK = ["x", "z", "y"], (2, 0, 1), (0, 2, 3, 1)


@pytest.mark.parametrize("save", [None, save_exported, save_onnx])
def test_a_net_takes_its_axes_in_its_own_order_and_is_swept(job, save):
    if save:
        save(nets.unet(), torch.zeros(1, 1, 10, 16, 20), job.folder / "net.pt2")
        job.settings["model"] = {"file": "net.pt2"}
    job.settings["model"]["axes"] = AXES
    reply = job.cli("run", "--serial")
    assert "context [6, 6, 4], step [2, 2, 1]" in reply.out and "\nSweep" in reply.out
    assert "tiles" not in reply.text
    turned = whole_pass(nets.unet(), job.raw.transpose(THERE), (4, 6, 6), (1, 2, 2))
    np.testing.assert_allclose(job.stored(), turned.transpose(BACK), rtol=0, atol=1e-5)


class Heads(torch.nn.Module):
    def forward(self, x):
        rising = x.view(len(x), -1).cumsum(1).view(x.shape)
        return {"mean": x.mean(), "maps": (x, rising[:, 0])}


def test_shapes_keep_y_and_x_and_any_head_is_turned_back(job):
    model = {"factory": f"{__name__}:Heads", "input_shape": [30, 40], "context": [0, 0]}
    job.settings["model"] = model | {"axes": "xy"}
    job.settings["output"]["select"] = "maps/1"
    del job.settings["blocks"]
    job.run()
    rising = (job.raw.swapaxes(1, 2) / 255).reshape(12, -1).cumsum(1).reshape(12, 40, 30)
    np.testing.assert_allclose(job.stored()[0], rising.swapaxes(1, 2), rtol=1e-4)


def test_a_nifti_gets_a_note_until_the_order_is_given(job):
    nibabel.save(nibabel.Nifti1Image(job.raw.T, np.eye(4)), job.folder / "scan.nii")
    job.settings["input"] = "scan.nii"
    assert "add `axes: [x, y, z]`" in " ".join(blockpredict.plan(job.config).notes)
    job.run()
    job.settings["model"]["axes"] = "zyx"
    settled = blockpredict.plan(job.config)
    assert settled.complete and "NIfTI" not in " ".join(settled.notes)
    job.settings["model"]["axes"] = "xyz"
    with pytest.raises(RefusedError, match=r"model\.axes was"):
        job.run()


@pytest.mark.parametrize("keys", [{"axes": "xy"}, {"input_shape": [8, 8]}])
def test_a_3d_net_does_not_take_a_section_for_a_volume_without_a_batch(job, keys):
    job.settings["model"] = {"factory": f"{__name__}:conv3d"} | keys
    with pytest.raises(RefusedError, match="convolves in 3D"):
        blockpredict.plan(job.config)


def conv3d():
    return nets.seeded(lambda: torch.nn.Conv3d(1, 1, 3, padding=1))


def test_each_axis_is_named_once(job):
    job.settings["model"]["axes"] = ["x", "x", "z"]
    with pytest.raises(RefusedError, match="once each"):
        blockpredict.plan(job.config)


def test_a_net_of_monai_needs_the_order_for_a_nifti(job):
    nibabel.save(nibabel.Nifti1Image(job.raw.T, np.eye(4)), job.folder / "scan.nii")
    args = {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "conv_only": True}
    job.settings["model"] = {"factory": f"{__name__}:of_monai", "args": args}
    job.settings["input"] = "scan.nii"
    with pytest.raises(RefusedError, match=r"axes: \[x, y, z\].*axes: \[z, y, x\]"):
        blockpredict.plan(job.config)
    job.settings["model"]["axes"] = "zyx"
    blockpredict.plan(job.config)


def of_monai(**args):
    from monai.networks.blocks import Convolution

    return nets.seeded(lambda: Convolution(**args))
