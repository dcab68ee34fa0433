"""`model.neighborhood` goes into the attributes of the outputs that hold affinities."""

import pytest
import zarr

from blockpredict.errors import ConfigError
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
