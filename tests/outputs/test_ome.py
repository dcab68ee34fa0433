"""OME-Zarr outputs and their lower levels."""

import shutil

import numpy as np
import pytest
import yaozarrs
import zarr

import blockpredict
from blockpredict.tasks.region import pyramid
from tests.jobs import noise, write_volume
from tests.outputs.shades import assert_close, shades, unfinish, use


def reduced(values, factors, function):
    """Over the last axes. A cell at the far edge has fewer voxels."""
    lead = values.ndim - len(factors)
    shape = [-(-n // f) for n, f in zip(values.shape[lead:], factors, strict=True)]
    result = np.empty((*values.shape[:lead], *shape))
    for cell in np.ndindex(*shape):
        box = values[..., *(slice(i * f, i * f + f) for i, f in zip(cell, factors, strict=True))]
        result[..., *cell] = function(box.reshape(*values.shape[:lead], -1))
    return result


def mean(cells):
    return cells.astype(float).mean(-1)


def mode(cells):
    return np.bincount(cells).argmax()


def assert_pyramid(job, factors, function=mean, tolerance=1e-6, path=None):
    levels = [job.stored((path or job.output) / f"s{n}") for n in range(len(factors) + 1)]
    for finer, coarser, factor in zip(levels, levels[1:], factors, strict=False):
        assert_close(coarser, reduced(finer, factor, function), tolerance)


@pytest.fixture
def image(job):
    use(job, layout="ome", levels=3)
    job.set_raw(noise((7, 19, 21)), resolution=[9.2, 4.6, 4.6], offset=[0.1, -4.6, 23])
    job.settings["blocks"]["shape"] = [3, 7, 8]
    return job


FACTORS = [(1, 2, 2), (2, 2, 2)]


@pytest.mark.parametrize(
    ("output", "tolerance"),
    [
        ({}, 1e-6),
        ({"zarr_format": 3, "dtype": "uint8"}, 0.5),
        ({"shard": True, "chunks": [1, 7, 4], "dtype": "float16"}, 1e-3),
        ({"argmax": True}, 0),
    ],
    ids=str,
)
def test_an_image_is_valid_and_its_levels_are_means_or_modes(image, output, tolerance):
    use(image, **output)
    image.run()
    yaozarrs.validate_zarr_store(image.output)
    wanted = shades(image.raw) * (255 if output.get("dtype") == "uint8" else 1)
    wanted = wanted.argmax(0) if "argmax" in output else wanted
    assert_close(image.stored(image.output / "s0"), wanted, tolerance)
    assert_pyramid(image, FACTORS, mode if "argmax" in output else mean, tolerance)
    attributes = zarr.open_group(image.output, mode="r").attrs
    is_new = "zarr_format" in output or "shard" in output
    version = attributes["ome"]["version"] if is_new else attributes["multiscales"][0]["version"]
    assert version == ("0.5" if is_new else "0.4")


def test_levels_are_placed_by_their_centres_and_read_back_at_one_corner(image):
    image.run()
    (multiscale,) = zarr.open_group(image.output, mode="r").attrs["multiscales"]
    assert [axis.get("unit") for axis in multiscale["axes"]] == [None, *["nanometer"] * 3]
    transforms = [dataset["coordinateTransformations"] for dataset in multiscale["datasets"]]
    assert [(scale["scale"], shift["translation"]) for scale, shift in transforms] == [
        ([1, 9.2, 4.6, 4.6], [0, 4.7, -2.3, 25.3]),
        ([1, 9.2, 9.2, 9.2], [0, 4.7, 0, 27.6]),
        ([1, 18.4, 18.4, 18.4], [0, 9.3, 4.6, 32.2]),
    ]
    for ome_alone in (False, True):
        for level, size in (("", (9.2, 4.6, 4.6)), ("s2", (18.4,) * 3)):
            if ome_alone:
                (image.output / (level or "s0") / ".zattrs").unlink()
            again = {"input": image.output / level, "output": image.folder / "again.zarr"}
            found = blockpredict.plan(image.settings | again).input
            assert (found.voxel_size, found.offset, found.units) == (size, (0.1, -4.6, 23), "nm")


def test_a_2d_image_without_units_is_valid(image):
    write_volume(image.input, noise((19, 21)))
    image.settings["blocks"]["shape"] = [7, 8]
    image.run()
    yaozarrs.validate_zarr_store(image.output)
    assert_pyramid(image, [(2, 2), (2, 2)])


def test_a_mask_and_outputs_of_different_depth(image):
    mask = np.zeros(image.raw.shape, np.uint8)
    mask[2:5, 6:9, 15:] = 1
    placed = {"resolution": [9.2, 4.6, 4.6], "offset": [0.1, -4.6, 23]}
    image.settings["mask"] = write_volume(image.folder / "mask.zarr", mask, **placed)
    shallow = {"path": "shallow.zarr", "layout": "ome", "levels": 2, "argmax": True}
    image.settings["output"] = ["plain.zarr", shallow, image.settings["output"]]
    image.run()
    assert_close(image.stored(image.output / "s0"), shades(image.raw) * mask)
    assert_pyramid(image, FACTORS)
    assert_pyramid(image, FACTORS[:1], mode, path=image.folder / "shallow.zarr")
    assert not (image.folder / "shallow.zarr/s2").exists()


def test_a_run_resumes_in_the_middle_of_the_pyramid(image):
    image.run()
    unfinish(image, [0], level=1)
    (image.output / "s1/0/0/0/0").write_bytes(b"torn")
    (image.output / "s2/0/0/0/0").unlink()
    assert image.run().computed == 2
    assert_pyramid(image, FACTORS)


@pytest.mark.parametrize("harm", ["deleted", "emptied", "replaced"])
def test_a_lost_level_is_never_taken_for_done(image, harm):
    image.run()
    level = image.output / "s1"
    if harm == "replaced":
        write_volume(level, np.ones_like(image.stored(level)))
        assert "unknown origin" in image.cli("run", "--serial").err
        shutil.rmtree(level)
    else:
        shutil.rmtree(level / "0" if harm == "emptied" else level)
    image.run()
    assert_pyramid(image, FACTORS)


def test_overwrite_leaves_no_old_level_and_changes_the_layout(image):
    image.run()
    use(image, levels=2)
    image.run(overwrite=True)
    assert not (image.output / "s2").exists()
    use(image, levels=1, layout="array")
    image.run(overwrite=True)
    assert_close(image.stored(), shades(image.raw))
    assert not (image.output / "s0").exists()


def test_a_level_is_not_an_output_of_its_own(image):
    image.run()
    use(image, path=str(image.output / "s1"), layout="array", levels=1)
    reply = image.cli("run", "--serial", "--overwrite")
    assert (reply.code, "a level of an OME-Zarr image" in reply.err) == (2, True)


@pytest.mark.parametrize(
    ("voxel_size", "sizes"),
    [
        ((40, 4, 4), [(40, 8, 8), (40, 16, 16), (40, 32, 32), (80, 64, 64)]),
        ((8, 8, 8), [(16, 16, 16)]),
        ((1, 4, 4), [(2, 4, 4), (4, 4, 4), (8, 8, 8)]),
    ],
)
def test_finer_axes_are_halved_first(voxel_size, sizes):
    levels = pyramid((999, 999, 999), voxel_size, len(sizes) + 1)
    assert [level.voxel_size for level in levels[1:]] == sizes
