"""Whole jobs give the reference's labels, bit for bit, whatever the blocks."""

import numpy as np
import pytest
import zarr

import blockpredict
from tests.jobs import write_volume
from tests.tasks.segment import reference
from tests.tasks.segment.segmenting import BACKWARD, blobs, expected


def random_settings(rng, method, ndim):
    def pick(*options):
        return options[rng.integers(len(options))]

    settings = {"method": method, "threshold": pick(0.3, 0.4, 0.5, 0.6), "min_size": pick(0, 0, 5)}
    if method == "seeded":
        growth = {"steps": pick(1, 3, 16), "min_seed": pick(0, 3)}
        return settings | growth | {"seed_below": pick(0.2, 0.4)}, 2
    if rng.random() < 0.3:
        settings["boundaries"] = True
    if method == "components":
        return settings, None
    settings |= {"smooth": pick(0, 0, 1, 2), "per_section": ndim == 3 and pick(False, False, True)}
    if settings.get("boundaries"):
        return settings, None
    return settings | {"neighborhood": (pick(-1, 1) * np.eye(ndim, dtype=int)).tolist()}, ndim


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("method", ["components", "agglomerate", "seeded"])
def test_random_jobs(method, seed, tmp_path):
    rng = np.random.default_rng([seed, len(method)])
    ndim = 2 if seed % 4 == 3 else 3
    shape = rng.integers(1 if seed % 8 == 2 else 6, 22 if ndim == 3 else 50, ndim).tolist()
    settings, channels = random_settings(rng, method, ndim)
    values = blobs(shape, seed, rng.choice([2, 3, 6, 256]), rng.choice([0, 0.7, 1.5]), channels)
    if seed % 5 < 2:
        settings["fill"] = seed // 2
    axes = {"axes": "c" * bool(channels) + "zyx"[-ndim:]}
    config = {
        "segment": settings | {"memory": "100kB" if seed % 3 else None},
        "input": {"path": write_volume(tmp_path / "in.zarr", values), **axes},
        "output": str(tmp_path / "out.zarr"),
        "blocks": {"shape": [int(rng.integers(max(1, n // 4), n + 1)) for n in shape]},
    }
    inside, crop = np.ones(shape, bool), (slice(None),) * ndim
    if seed % 2:
        inside = blobs(shape, seed + 100, blur=3) > 110
        inside[(-1,) * ndim] = True
        inside[..., : shape[-1] // 3] = False
        config["mask"] = write_volume(tmp_path / "mask.zarr", inside.astype(np.uint8))
    if seed % 3 == 0:
        begin = [int(rng.integers(0, n // 3 + 1)) for n in shape]
        crop = tuple(slice(b, None) for b in begin)
        config["roi"] = {"offset": begin, "shape": list(inside[crop].shape), "units": "voxels"}

    blockpredict.run(config, serial=True)

    labels = zarr.open_array(config["output"])[:]
    assert labels.dtype == np.uint64
    np.testing.assert_array_equal(labels, expected(values[..., *crop], inside[crop], **settings))


@pytest.mark.parametrize("smooth", [None, 0, 2])
def test_perfect_affinities_keep_thin_sheets_apart_from_thick_ones(tmp_path, smooth):
    truth = np.broadcast_to(np.repeat(np.arange(1, 9), [5, 1, 4, 1, 1, 6, 1, 5]), (6, 10, 24))
    values = np.stack([truth == np.roll(truth, 1, axis) for axis in range(3)]) * np.uint8(255)
    config = {
        "segment": {"method": "agglomerate", "neighborhood": BACKWARD, "smooth": smooth},
        "input": {"path": write_volume(tmp_path / "in.zarr", values), "axes": "czyx"},
        "output": str(tmp_path / "out.zarr"),
        "blocks": {"shape": [6, 5, 5]},
    }
    np.testing.assert_array_equal(blockpredict.run(config, serial=True)[0].array[:], truth)


def test_a_block_with_more_graph_edges_than_expected(tmp_path):
    """Crossed stripes in two sections: each of one section touches all of the other."""
    values = np.zeros((3, 2, 120, 120), np.uint8)
    values[0], values[1, 0, :, ::2], values[2, 1, ::2] = 90, 255, 255
    settings = {"threshold": 0.4, "per_section": True}
    config = {
        "segment": {
            "method": "agglomerate",
            "neighborhood": np.eye(3, dtype=int).tolist(),
            **settings,
        },
        "input": {"path": write_volume(tmp_path / "in.zarr", values), "axes": "czyx"},
        "output": str(tmp_path / "out.zarr"),
    }
    blockpredict.run(config, serial=True)
    wanted = reference.agglomerate(values, 102, sign=1, smooth=1, per_section=True)
    assert wanted.max() == 120
    np.testing.assert_array_equal(zarr.open_array(config["output"])[:], wanted)
