"""Whatever the volume, ROI, blocks and runner, the result is that of one whole-volume pass."""

import math

import numpy as np
import pytest
import torch

from blockpredict.engine import memory
from tests import nets
from tests.jobs import noise, write_volume
from tests.reference import whole_pass

# Pooling, kernel, step, and what the valid net crops on each side.
NETS = [
    ([], (3, 5, 1), (1, 1, 1), (2, 4, 0)),
    ([(1, 2, 2), (2, 2, 2)], (1, 3, 3), (2, 4, 4), (0, 14, 14)),
    ([(1, 2, 3), (1, 3, 2)], (3, 3, 1), (1, 6, 6), (6, 18, 0)),
    ([(2, 4, 1)], (3, 3, 3), (2, 4, 1), (6, 10, 4)),
]


def accepted_output(net, axis, context, step, length):
    """The least output length, from `length` up, at which no pooling drops a remainder."""

    def fits(size, level):
        size -= level.before.kernel_size[axis] - 1
        factor = level.pooling and level.pooling[axis]
        return not factor or (size % factor == 0 and fits(size // factor, level.below))

    return next(n for n in range(length, length + step) if fits(n + 2 * context, net))


@pytest.mark.parametrize("seed", range(60))
def test_any_volume_roi_block_and_tile_gives_the_whole_volume_pass(job, monkeypatch, seed):
    random = np.random.default_rng(seed)
    pooling, kernel, step, context = NETS[seed % len(NETS)]
    padded, channels = bool(random.integers(2)), int(random.integers(1, 3))
    pad = str(random.choice(["zeros", "reflect", "edge"]))
    shape = random.integers([1, 2, 2], [14, 70, 50])
    begin = random.integers(0, shape) * random.integers(2)
    end = random.integers(begin + 1, shape + 1) if random.integers(2) else shape
    args = {"pooling": pooling, "kernel": kernel, "padded": padded, "inputs": channels}
    job.set_raw(noise((channels, *shape), seed), axes=list("czyx"))
    job.settings["model"]["args"] = args
    job.settings["model"]["sweep"] = seed % 3 == 0
    job.settings["input"]["pad"] = pad
    job.settings["blocks"]["shape"] = random.integers([4, 12, 12], [16, 80, 60]).tolist()
    job.settings["roi"] = {
        "offset": begin.tolist(),
        "shape": (end - begin).tolist(),
        "units": "voxels",
    }
    limit = int(10 ** random.uniform(4.2, 6))
    monkeypatch.setattr(memory, "most_tile_voxels", lambda *_: limit)

    (output,) = job.run()

    net = nets.unet(**args)
    if padded:
        context, multiples = (0, 0, 0), step
    else:
        multiples = [accepted_output(net, i, context[i], step[i], shape[i]) for i in range(3)]
    expected = whole_pass(net, job.raw, context, multiples, pad)[:, *map(slice, begin, end)]
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
    assert output.offset == tuple(np.add([80, 8, 12], begin * [40, 4, 4]))


def test_one_of_those_nets_has_an_output_that_is_no_multiple_of_its_step():
    remainders = [
        accepted_output(nets.unet(pooling, kernel), 1, context[1], step[1], 24) % step[1]
        for pooling, kernel, step, context in NETS
    ]
    assert any(remainders)


@pytest.mark.parametrize("seed", range(8))
def test_the_output_is_zero_outside_a_mask_of_any_resolution_whatever_the_blocks(job, seed):
    random = np.random.default_rng(seed)
    size = np.array([40, 4, 4]) * random.choice([0.5, 1, 2.5, 8], 3)
    offset = np.array([80, 8, 12]) + random.integers(-3, 3, 3) * [40, 4, 4]
    mask = random.random(np.ceil([400, 100, 140] / size).astype(int)) < 0.4
    mask[:, :, mask.shape[2] // 2 :] = False
    mask[:, :, 0] = True
    placed = {"resolution": size.tolist(), "offset": offset.tolist()}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask.astype(np.uint8), **placed)
    job.settings["blocks"]["shape"] = random.integers(4, 16, 3).tolist()

    job.run()

    centres = (np.indices(job.raw.shape).T + 0.5) * [40, 4, 4] + [80, 8, 12]
    cells = np.floor((centres - offset) / size).astype(int)
    present = ((cells >= 0) & (cells < mask.shape)).all(-1)
    inside = (present & mask[*np.clip(cells, 0, np.array(mask.shape) - 1).T].T).T
    np.testing.assert_allclose(job.stored(), job.expected() * inside, rtol=0, atol=1e-5)
    assert not job.stored()[:, ~inside].any()
    assert job.status()["masked"] > 0


@pytest.mark.parametrize(
    ("normalize", "function"),
    [
        ({"from": [0, 255], "to": [-1, 1]}, lambda x: x / 127.5 - 1),
        ({"mean": 128, "std": 33}, lambda x: (x - 128) / 33),
    ],
)
def test_padding_is_in_raw_values(job, normalize, function):
    job.settings["input"]["normalize"] = normalize
    job.run()
    expected = whole_pass(nets.unet(), job.raw, (4, 6, 6), (1, 2, 2), normalize=function)
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


def test_wide_integers_keep_their_digits_until_they_are_normalised(job):
    small = job.raw
    job.set_raw(small.astype(np.int64) + 10**9)
    job.settings["input"] |= {"normalize": {"mean": 10**9, "std": 255}, "pad": "edge"}
    job.run()
    expected = whole_pass(nets.unet(), small, (4, 6, 6), (1, 2, 2), "edge")
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("precision", "bound"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_a_16_bit_precision_is_used_and_close(job, precision, bound):
    job.settings["model"]["precision"] = precision
    job.run()
    assert 1e-5 < np.abs(job.stored() - job.expected()).max() < bound


@pytest.mark.parametrize(
    ("activation", "function"),
    [("sigmoid", torch.sigmoid), ("tanh", torch.tanh), ("softmax", lambda x: x.softmax(0))],
)
def test_activations(job, activation, function):
    job.settings["model"]["activation"] = activation
    job.run()
    expected = function(torch.from_numpy(job.expected())).numpy()
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("dtype", "top"), [("uint8", 255), ("uint16", 65535)])
def test_integers_are_rounded_and_clipped_values_are_counted(job, dtype, top):
    job.settings["output"] |= {"dtype": dtype, "range": [-0.1, 0.2]}
    reply = job.cli("run", "--serial")
    levels = (job.expected().astype(float) + 0.1) / 0.3 * top
    assert np.abs(job.stored() - levels.clip(0, top)).max() <= 0.5 + 1e-5 * top
    outside = np.count_nonzero((levels.round() < 0) | (levels.round() > top))
    counted = int(reply.out.split("Warning")[1].split()[0].replace(",", ""))
    assert outside > 100
    assert math.isclose(counted, outside, abs_tol=2)
