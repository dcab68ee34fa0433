"""Several inputs meet in world space."""

import json

import pytest

from blockpredict.errors import ResumeError, VolumeError
from tests.jobs import noise, write_volume
from tests.outputs.shades import assert_close, shades, unfinish, use

IN_MICRONS = {"resolution": [0.04, 0.004, 0.004], "offset": [0.04, 0, 0], "units": ["um"] * 3}


def add_input(job, values, **placed):
    use(job, "Difference")
    job.settings["input"] = [str(job.input), write_volume(job.folder / "b.zarr", values, **placed)]


def test_a_larger_input_in_other_units_is_aligned(job):
    other = noise((14, 33, 44), seed=1)
    add_input(job, other, **IN_MICRONS)
    job.run()
    assert_close(job.stored()[0], job.raw / 255 - other[1:13, 2:32, 3:43] / 255)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offset": [0.04, 0.002, 0]}, r"offset \[0.04, 0.002, 0\], in um.*offset \[80, 8, 12\]"),
        ({"resolution": [0.04, 0.008, 0.008]}, r"\[0.04, 0.008, 0.008\].*\[40, 4, 4\]"),
        ({"offset": [0.16, 0, 0]}, r"covers roi: {offset: \[2, 0, 0\], shape: \[10, 30, 40\]"),
        ({"offset": [4, 0, 0]}, "do not overlap"),
    ],
)
def test_grids_that_do_not_line_up_are_refused_with_their_values(job, changes, words):
    add_input(job, noise((14, 33, 44)), **IN_MICRONS | changes)
    with pytest.raises(VolumeError, match=words):
        job.run()


@pytest.mark.parametrize("layout", ["array", "ome"])
def test_auto_context_reads_an_earlier_run_once_that_is_complete(job, layout):
    use(job, layout=layout, channels=[1, 0], dtype="uint8")
    job.settings["roi"] = {"offset": [2, 3, 4], "shape": [5, 20, 9], "units": "voxels"}
    job.run()
    first = job.settings
    job.settings = {
        **first,
        "input": [str(job.input), str(job.output)],
        "output": {"path": "2.zarr"},
    }
    use(job, "Difference")
    second = job.settings
    (output,) = job.run()
    wanted = shades(job.raw[2:7, 3:23, 4:13])
    assert_close(output.array[0], wanted[0] - wanted[1])

    job.settings = first
    job.run(overwrite=True)
    job.settings = second
    assert job.run().computed == 0  # it was made again alike

    job.settings = {**first, "output": first["output"] | {"range": [0, 2]}}
    job.run(overwrite=True)
    job.settings = second
    with pytest.raises(ResumeError, match=r"the voxels of .* have changed"):
        job.run()

    job.settings = {**first, "output": first["output"] | {"range": [0, 2]}}
    unfinish(job, [0])
    job.settings = second
    with pytest.raises(VolumeError, match="not complete"):
        job.run(overwrite=True)


def test_plan_gives_the_geometry_and_where_each_value_came_from(job):
    job.settings["input"]["offset"] = [1, 2, 3]
    plan = json.loads(job.cli("plan", "--json").out)
    assert [plan[key] for key in ("context", "step", "exact", "block_shape", "blocks")] == [
        [4, 6, 6],
        [1, 2, 2],
        True,
        [6, 16, 16],
        12,
    ]
    placed = [plan["input"][key] for key in ("shape", "voxel_size", "offset")]
    assert placed == [[12, 30, 40], [40, 4, 4], [1, 2, 3]]
    text, origins = job.cli("plan").out, plan["input"]["origins"]
    assert "`resolution`" in origins["voxel_size"]
    assert origins["offset"] == "input.offset"
    assert "voxel size: attribute `resolution`" in text
    assert "axes: not in the metadata" in text
