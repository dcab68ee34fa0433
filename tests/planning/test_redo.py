"""`--redo`: after an edit, the blocks that see it are done again, and no others."""

import json

import numpy as np
import pytest
import zarr

import blockpredict
from tests import nets
from tests.jobs import noise, write_volume
from tests.planning.test_changes import edit
from tests.reference import whole_pass

PLACED = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}


@pytest.fixture
def wide(job):
    job.set_raw(noise((6, 16, 96)))
    return job


@pytest.mark.parametrize("x", [0, 21, 22, 40, 95])
def test_the_result_is_that_of_the_edited_input(wide, x):
    wide.settings["output"] |= {"layout": "ome", "levels": 2}
    wide.run()
    edit(wide, 3, 8, x)
    assert "--redo" in wide.cli("run", "--serial").err
    assert wide.run(redo=f"3:4,:,{x}:{x + 1}").computed <= 4  # of 9
    expected = wide.expected()
    np.testing.assert_allclose(wide.stored(wide.output / "s0"), expected, rtol=0, atol=1e-5)
    coarse = expected.reshape(2, 6, 8, 2, 48, 2).mean((3, 5))
    np.testing.assert_allclose(wide.stored(wide.output / "s1"), coarse, rtol=0, atol=1e-5)
    assert wide.run().computed == 0


@pytest.mark.parametrize(
    ("region", "words"),
    [
        (":,:,0:4", "have changed"),
        (":,:,90:200", "shape is [6, 16, 96]"),
        ("3", "Z0:Z1"),
        ("mask", "with a mask"),
    ],
)
def test_a_wrong_region_is_refused(wide, region, words):
    wide.run()
    edit(wide, 3, 8, 90)
    reply = wide.cli("run", "--serial", "--redo", region)
    assert (reply.code, words in reply.err) == (2, True)


def test_a_mask_that_was_painted_and_erased(wide):
    mask = np.ones_like(wide.raw)
    mask[..., :32] = 0
    wide.settings["mask"] = write_volume(wide.folder / "mask.zarr", mask, **PLACED)
    wide.run()
    mask[..., 20:24], mask[..., 80:] = 1, 0
    zarr.open_array(wide.folder / "mask.zarr")[:] = mask
    assert "--redo mask" in wide.cli("run", "--serial").err
    assert wide.run(redo="mask").computed == 2
    np.testing.assert_allclose(wide.stored(), wide.expected() * mask, rtol=0, atol=1e-5)
    assert (wide.run().computed, wide.status()["masked"]) == (0, 1)


def test_a_later_step_is_stale_until_it_has_followed(wide):
    second = {"factory": f"{nets.__file__}:unet", "args": {"inputs": 2, "seed": 1}}
    late = {"model": second, "input": str(wide.output), "output": "late.zarr"}
    wide.settings["steps"] = {"early": {}, "late": late}
    wide.run()
    edit(wide, 3, 8, 2)
    blockpredict.run(wide.config, serial=True, redo=":,:,2:3", only={"step": "early"})
    jobs = json.loads(wide.cli("status", "--json").out)["jobs"]
    assert [job["complete"] for job in jobs] == [True, False]

    results = wide.run()
    assert [result.computed for result in results] == [0, 1]
    net = nets.unet(inputs=2, seed=1)
    expected = whole_pass(net, wide.expected(), (4, 6, 6), (1, 2, 2), normalize=lambda x: x)
    np.testing.assert_allclose(results[1][0].array[:], expected, rtol=0, atol=1e-5)
    assert "2 complete" in wide.cli("status").out
