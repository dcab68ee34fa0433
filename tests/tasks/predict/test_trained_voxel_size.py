"""`plan` offers the voxel size that a bioimage.io package names, and never applies it."""

import pytest
from torch import nn

import blockpredict
from tests.jobs import write_volume
from tests.models.loaders.exports import save_bioimageio
from tests.models.loaders.nets import noise
from tests.models.loaders.test_bioimageio import unpacked


def use_package(job, **axis_keys):
    def edit(content):
        for tensor in (*content["inputs"], *content["outputs"]):
            for axis in tensor["axes"]:
                axis.update(axis_keys if axis["type"] == "space" else {})

    path = job.folder / "package.zip"
    save_bioimageio(nn.Conv2d(1, 1, 1).eval(), noise(1, 1, 16, 20), path)
    job.settings["model"] = {"file": str(unpacked(path, edit))}


def offers(job):
    return [note for note in blockpredict.plan(job.config).notes if "voxel size" in note]


def test_another_size_is_offered_and_taken_only_when_asked(job):
    use_package(job, scale=0.008, unit="micrometer")
    (offer,) = offers(job)
    assert "the input has [4, 4]" in offer
    assert "`voxel_size: [8, 8]` and `units: nm`" in offer
    assert blockpredict.plan(job.config).output.shape == (1, 12, 30, 40)
    job.settings["model"] |= {"voxel_size": [8, 8], "units": "nm"}
    assert not offers(job)
    assert blockpredict.plan(job.config).output.shape == (1, 12, 15, 20)
    del job.settings["model"]["voxel_size"], job.settings["model"]["units"]
    write_volume(job.input, job.raw)
    assert "no known voxel size" in offers(job)[0]


@pytest.mark.parametrize("keys", [{"scale": 8}, {"scale": 4.01, "unit": "nanometer"}])
def test_a_scale_with_no_unit_or_the_inputs_own_is_not_offered(job, keys):
    use_package(job, **keys)
    assert not offers(job)
