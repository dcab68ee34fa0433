"""`model.neighborhood` goes into the attributes of the outputs that hold affinities."""

import numpy as np
import pytest
import torch
import zarr

from blockpredict.errors import ConfigError, ResumeError
from tests.jobs import noise

OFFSETS = [[-1, 0, 0], [0, -1, 0], [0, 0, -3]]


def test_each_output_has_the_offsets_of_its_own_first_channels(job):
    job.set_raw(noise((2, 4, 4)))
    job.settings["model"] |= {"args": {"pooling": [], "outputs": 4}, "neighborhood": OFFSETS}
    cases = {
        "all": ({}, OFFSETS),
        "chosen": ({"channels": [2, 0, 3, 1]}, [OFFSETS[2], OFFSETS[0]]),
        "other": ({"channels": [3]}, None),
        "labels": ({"argmax": True}, None),
    }
    paths = {name: str(job.folder / "out.zarr" / name) for name in cases}
    job.settings["output"] = [{"path": paths[name], **keys} for name, (keys, _) in cases.items()]
    job.run()
    for name, (_, expected) in cases.items():
        assert zarr.open_array(paths[name], mode="r").attrs.get("neighborhood") == expected


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (OFFSETS, "3 offsets, but the model gives 2"),
        ([[0, 1]], "the model is 3D"),
        ([[0, 0, 0]], "joins a voxel to itself"),
    ],
)
def test_a_neighborhood_that_does_not_fit_the_model_is_refused(job, offsets, message):
    job.settings["model"] |= {"args": {"pooling": []}, "neighborhood": offsets}
    with pytest.raises(ConfigError, match=message):
        job.run()


class Heads(torch.nn.Module):
    def forward(self, x):
        right = x * torch.nn.functional.pad(x, (0, 1))[..., 1:]
        return torch.cat([x, x], 1), right, x * 1


ALONG_X = [[0, 0, 1]]


def use_heads(job, *outputs):
    job.set_raw(noise((2, 4, 6)))
    job.settings["model"] = {"factory": f"{__file__}:Heads", "neighborhood": ALONG_X}
    job.settings["output"] = [{"path": f"out.zarr/{i}", **keys} for i, keys in enumerate(outputs)]


def neighborhoods(result):
    return [output.array.attrs.get("neighborhood") for output in result]


def test_the_offsets_go_to_the_head_that_fits_and_flips_shift_no_other(job):
    use_heads(job, {"select": 0}, {"select": 1})
    job.settings["model"]["flips"] = ["x"]
    result, x = job.run(), job.raw / 255
    assert neighborhoods(result) == [None, ALONG_X]
    np.testing.assert_allclose(result[0].array[:], [x, x], atol=1e-6)
    np.testing.assert_allclose(result[1].array[0, ..., :-1], x[..., :-1] * x[..., 1:], atol=1e-6)
    job.settings["output"][1]["neighborhood"] = job.settings["model"].pop("neighborhood")
    assert job.run().computed == 0
    job.settings["output"][1]["neighborhood"] = [[0, 0, -1]]
    with pytest.raises(ResumeError, match=r"output\.1\.neighborhood"):
        job.run()


@pytest.mark.parametrize("selects", [[1, 2], [0]])
def test_an_output_settles_which_head_has_the_affinities(job, selects):
    use_heads(job, *({"select": select} for select in selects))
    with pytest.raises(ConfigError, match=r"output\.neighborhood"):
        job.run()
    job.settings["output"][0]["neighborhood"] = ALONG_X
    assert neighborhoods(job.run()) == [ALONG_X, None][: len(selects)]
