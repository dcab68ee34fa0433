"""A Cellpose file predicts as Cellpose does. A benchmark compares it with the real one."""

import math
import sys

import numpy as np
import pytest
import torch
import zarr
from torch.nn import functional

import blockpredict
from blockpredict.errors import RefusedError
from blockpredict.models.loaders.cellpose.package import net_class
from blockpredict.tasks import measuring
from blockpredict.volumes import value_sample
from tests.jobs import noise, write_volume
from tests.models.loaders.cellpose_files import write_random_net

PLANES = ["yx", "zx", "zy"]


@pytest.fixture
def cells(job, monkeypatch):
    in_child = "blockpredict.models.tracing.geometry.in_child"
    monkeypatch.setattr(in_child, lambda trace: trace(lambda shape: None))
    job.file = job.folder / "cyto"
    job.net = write_random_net(job.file)
    job.settings["model"] = {"file": "cyto"}
    del job.settings["blocks"]
    return job


def set_input(job, shape, axes, **placement):
    job.raw = noise(shape) + np.linspace(0, 300, shape[-1]).astype(np.uint16)
    write_volume(job.input, job.raw, chunks=(16,) * len(shape), axes=list(axes), **placement)


@torch.no_grad()
def on_sections(net, sections):
    """Blend Cellpose's windows over a tensor of (section, channel, y, x)."""
    lengths = sections.shape[2:]
    lacking = [16 + -n % 16 for n in lengths]
    padded = functional.pad(sections, [p for n in lacking[::-1] for p in (n // 2, n - n // 2)])
    taper = 1 / (1 + torch.exp(((torch.arange(224) - 111.5).abs() - 92) / 7.5))
    windows = []
    for length in padded.shape[2:]:
        size, count = min(224, length), math.ceil(1.2 * length / 224) if length > 224 else 1
        starts = np.linspace(0, length - size, count).astype(int)
        windows.append([(slice(n, n + size), taper[112 - size // 2 :][:size]) for n in starts])
    total, weights = torch.zeros(len(padded), 3, *padded.shape[2:]), torch.zeros(padded.shape[2:])
    for y, rows in windows[0]:
        for x, columns in windows[1]:
            total[..., y, x] += net(padded[..., y, x])[0] * rows.outer(columns)
            weights[y, x] += rows.outer(columns)
    inside = [slice(n // 2, n // 2 + length) for n, length in zip(lacking, lengths, strict=True)]
    return (total / weights)[..., *inside]


def expected(net, raw, factors=(1, 1, 1), planes=False):
    """Cellpose's flows and logit for a whole array of (channel, z, y, x)."""
    low, high = np.percentile(raw, [1, 99], axis=(1, 2, 3), keepdims=True)
    x = torch.zeros(1, 2, *raw.shape[1:])
    x[0, : len(raw)] = torch.tensor((raw - low) / (high - low))
    shape = [int(n * factor) for n, factor in zip(raw.shape[1:], factors, strict=True)]
    x, total = functional.interpolate(x, shape, mode="trilinear")[0], torch.zeros(4, *shape)
    for across in range(3 if planes else 1):
        channels = [n for n in range(4) if n != across]
        total[channels] += on_sections(net, x.movedim(1 + across, 0)).movedim(0, 1 + across)
    return functional.interpolate(total[None], raw.shape[1:], mode="trilinear")[0, 1 - planes :]


def assert_stored(job, wanted):
    np.testing.assert_allclose(job.stored(), wanted.squeeze(), rtol=0, atol=2e-5)


def test_a_grey_image_in_blocks_equals_one_pass(cells):
    set_input(cells, (37, 401), "yx")
    cells.settings["blocks"] = {"shape": [20, 190]}
    cells.run()
    assert_stored(cells, expected(cells.net, cells.raw[None, None]))
    assert zarr.open_array(cells.output).attrs["diameter"] == 30


def test_sections_are_resized_and_keep_the_percentiles_of_their_own_pixels(cells, monkeypatch):
    monkeypatch.setattr(value_sample, "_MAX_VALUES", 400)  # so that workers count the input
    monkeypatch.setattr(value_sample, "_CENSUS_BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(measuring, "_MOST_BYTES_WHILE_PLANNING", 0)
    set_input(cells, (2, 2, 21, 150), "czyx")
    cells.settings["model"]["diameter"] = 17
    cells.settings["blocks"] = {"shape": [1, 21, 70]}
    cells.run()
    assert_stored(cells, expected(cells.net, cells.raw, (1, 30 / 17, 30 / 17)))
    assert zarr.open_array(cells.output).attrs["diameter"] == 17
    assert blockpredict.plan(cells.config).complete
    cells.settings["model"]["diameter"] = 18
    with pytest.raises(RefusedError, match=r"model\.diameter was 17"):
        cells.run()


def test_three_planes_are_summed_on_cubic_voxels(cells):
    set_input(cells, (5, 21, 30), "zyx", resolution=[3, 1, 1])
    cells.settings["model"] |= {"planes": PLANES, "diameter": 45}
    cells.settings["blocks"] = {"shape": [3, 21, 16]}
    cells.run()
    assert_stored(cells, expected(cells.net, cells.raw[None], (2, 2 / 3, 2 / 3), planes=True))


def test_the_old_nuclei_file_has_its_diameter_by_name(cells):
    state = {k: v for k, v in cells.net.state_dict().items() if not k.startswith("diam_")}
    torch.save(state, cells.folder / "nucleitorch_0", _use_new_zipfile_serialization=False)
    cells.settings["model"] = {"file": "nucleitorch_0", "diameter": 8.5}
    assert "the model sees [12, 60, 80]" in cells.cli("plan").out


def test_the_plan_offers_the_diameter_that_cellpose_would_assume(cells):
    torch.save(cells.net.state_dict() | {"diam_labels": torch.tensor([41.5])}, cells.file)
    assert "`diameter: 41.5`" in cells.cli("plan").out


def test_the_file_is_still_the_weights_of_a_factory(cells):
    factory = "tests.models.loaders.test_cellpose:own_net"
    cells.settings["model"] = {"factory": factory, "weights": "cyto", "input_shape": [16, 16]}
    cells.settings["output"]["select"] = 0
    set_input(cells, (2, 16, 16), "cyx")
    assert "2D torch module" in cells.cli("plan").out


def own_net():
    return net_class()([2, 4, 4], 3, 3)


def save_transformer(job, *names):
    names = ["encoder.patch_embed.proj.weight", "diam_labels", *names]
    torch.save(dict.fromkeys(names, torch.ones(1)), job.file)


class Trap:
    def __reduce__(self):
        return sys.exit, (3,)


REFUSED = {
    "up to 2 channel.*has 3.*input.channels": lambda job: set_input(job, (3, 9, 9), "cyx"),
    "takes one input": lambda job: job.settings.update(input=[job.settings["input"]] * 2),
    "diameter .* above 0, as none is estimated": {"diameter": 0},
    "diameter is 0.01.*in the input's pixels": {"diameter": 0.01},
    "keep one way to resize": {"diameter": 9, "voxel_size": [1, 1]},
    "is not accepted(.|\n)*Use .52, 52": {"input_shape": [51, 51]},
    "take all three planes": {"planes": ["yx", "zx"]},
    "has its own order": {"axes": ["x", "y"]},
    "Cellpose 4": lambda job: save_transformer(job, "W2"),
    "transformer of Cellpose 3": save_transformer,
    "1 output channel.*restoration": lambda job: write_random_net(job.file, outputs=1),
    "would run code": lambda job: torch.save(job.net.state_dict() | {"a": Trap()}, job.file),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal(cells, message):
    change = REFUSED[message]
    change(cells) if callable(change) else cells.settings["model"].update(change)
    with pytest.raises(RefusedError, match=message):
        blockpredict.plan(cells.config)


def test_a_missing_extra_is_named(cells, monkeypatch):
    monkeypatch.setitem(sys.modules, "cellpose", None)
    with pytest.raises(RefusedError, match="`cellpose` extra"):
        blockpredict.plan(cells.config)
