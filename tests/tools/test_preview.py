import numpy as np
import pytest
from PIL import Image

from blockpredict.config.loading import load_config
from blockpredict.tools.picture import MASKED, TOO_HIGH, TOO_LOW, draw_preview
from tests.jobs import files_in, noise, write_volume
from tests.jobs import preview_of as preview_of_config
from tests.tools.models import model


def preview_of(job, at=None):
    return preview_of_config(load_config(job.config), at)


def drawn(job, *arguments):
    reply = job.cli("preview", "-o", job.folder / "preview.png", *arguments)
    assert reply.code == 0, reply.text
    return reply.out, np.asarray(Image.open(job.folder / "preview.png"))


def having(pixels, colour):
    return (pixels == colour).all(-1)


def test_the_sections_are_those_of_the_whole_pass(job):
    fed, *channels = preview_of(job, [7, 11, 20]).panels
    np.testing.assert_allclose(fed.sections[0], job.raw[7] / 255)
    np.testing.assert_allclose(fed.sections[1], job.raw[6:9, 11] / 255)
    for panel, expected in zip(channels, job.expected(), strict=True):
        np.testing.assert_allclose(panel.sections[0], expected[7], atol=1e-5)
        np.testing.assert_allclose(panel.sections[1], expected[6:9, 11], atol=1e-5)


def test_only_the_picture_is_written_whatever_is_at_the_output(job):
    job.settings["model"] = model("linear")
    write_volume(job.output, noise((3, 4, 5)))
    job.settings["workers"] = {"launcher": "slurm", "device": "cuda"}
    assert job.config
    before = files_in(job.folder)
    text, _ = drawn(job)
    (job.folder / "preview.png").unlink()
    assert files_in(job.folder) == before
    assert "voxel [6, 15, 20]" in text
    assert "input: raw 0 to 254, fed as 0 to 0.996" in text
    assert "affs, channel 0: 0 to 0.996" in text
    assert "Warning" not in text


def test_the_picture_and_its_scale_bar_are_true_to_the_voxels(job):
    job.set_raw(np.full((3, 20, 32), 255, np.uint8), resolution=[12, 8, 4])
    job.settings["model"] = model("linear", gains=[2.0])
    job.settings["output"]["dtype"] = "uint8"
    _, pixels = drawn(job)
    # 160 by 128 nm above 36 by 128 nm, at 3 pixels for each nm.
    widths = having(pixels, TOO_HIGH).sum(1)
    rows = np.flatnonzero(widths == widths.max())
    assert widths.max() == 384
    assert [len(run) for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)] == [480, 108]
    assert having(pixels[-21, :80], pixels[-21, 16]).sum() == 20 * 3


def test_a_missing_sigmoid_is_drawn_and_said_with_its_share(job):
    job.set_raw(np.tile(np.array([0, 128, 255, 255], np.uint8), (3, 8, 2)))
    job.settings["model"] = model("linear", gains=[8.0], biases=[-3.5])
    job.settings["output"]["dtype"] = "uint8"
    text, pixels = drawn(job)
    assert "-3.5 to 4.5, no activation; 75% outside [0, 1]" in text
    assert "set model.activation to sigmoid" in text
    high, low = having(pixels, TOO_HIGH).sum(), having(pixels, TOO_LOW).sum()
    assert high / low == pytest.approx(2, rel=0.02)

    text, pixels = drawn(job, "--set", "model.activation=sigmoid")
    assert "Warning" not in text
    assert not (having(pixels, TOO_HIGH) | having(pixels, TOO_LOW)).any()


MISTAKES = {
    "no normalisation": ({"input": {"normalize": "none"}}, "far outside [-1, 1]"),
    "the range of 16 bits": (
        {"input": {"normalize": {"from": [0, 65535], "to": [0, 1]}}},
        "almost no contrast",
    ),
    "logits as floats": ({"model": model("linear", gains=[9.0])}, "not probabilities"),
    "two sigmoids": ({"model": {"activation": "sigmoid"}}, "a second sigmoid?"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_in_the_caption_and_the_lines(job, mistake):
    changes, alarm = MISTAKES[mistake]
    job.settings["model"] = model("linear")
    for section, keys in changes.items():
        job.settings[section] |= keys
    text, pixels = drawn(job)
    assert alarm in text
    assert "Set input.normalize" in text or "activation to" in text
    assert (np.abs(pixels[:80].astype(int) - TOO_HIGH).max(-1) < 40).any()


@pytest.mark.parametrize("name", ["doubling", "linear"])
def test_input_and_output_of_a_rescaling_model_cover_the_same_space(job, name):
    job.set_raw(noise((3, 150, 2)).repeat(2, 1).repeat(2, 2))
    job.settings["model"] = model(name) if name == "doubling" else model(name, stride=2)
    job.settings["roi"] = {"offset": [1, 10, 0], "shape": [2, 280, 4], "units": "voxels"}
    preview = preview_of(job, [2, 151, 1])
    fed, result = preview.panels
    for raw, values in zip(fed.sections, result.sections, strict=True):
        repeats = np.floor_divide(raw.shape, values.shape)
        np.testing.assert_allclose(np.kron(values, np.ones(repeats)), raw, atol=1e-6)
    assert len(fed.sections[0]) == 256
    np.testing.assert_allclose(fed.sections[1][1, ::-1][0], job.raw[2, 151, -1] / 255)
    assert preview.extents[0] == (512 if name == "doubling" else 1024, 16)


def test_a_2d_image_has_no_strip(job):
    job.set_raw(noise((30, 40)), resolution=[4, 4], offset=[0, 0], units=["nm"] * 2)
    job.settings |= {"model": model("linear", ndim=2), "blocks": {}}
    (section,) = preview_of(job, [3, 4]).panels[1].sections
    np.testing.assert_allclose(section, job.raw / 255, atol=1e-6)
    assert "voxel [15, 20]" in drawn(job)[0]


def test_several_inputs_and_outputs_with_many_channels_and_argmax(job):
    second = noise((20, 14, 34, 44), seed=1)
    placing = {"resolution": [40, 4, 4], "offset": [40, 0, 4], "axes": list("czyx")}
    other = write_volume(job.folder / "other.zarr/b", second, **placing)
    job.settings["model"] = model("Pair")
    job.settings["input"] = [str(job.input), other]
    job.settings["output"] = [
        {"path": f"{job.output}-sum", "select": "sum"},
        {"path": f"{job.output}-both", "select": "both", "argmax": True},
    ]
    preview = preview_of(job)
    panels = {panel.title: panel.sections[0] for panel in preview.panels}
    aligned = second[:, 7, 2:32, 2:42]
    np.testing.assert_allclose(panels["input.1, channel 3"], aligned[3] / 255)
    classes = np.concatenate([job.raw[6:7], aligned]).argmax(0)
    np.testing.assert_array_equal(panels["affs-both, argmax"], classes)
    assert len(panels) == 1 + 4 + 1 + 1 + 16
    assert ("Note", "Of the 21 channels of output.1, the first 16 are shown.") in preview.remarks
    assert max(draw_preview(preview).size) < 2500


def test_it_goes_to_the_mask_and_leaves_masked_voxels_out_of_the_ranges(job):
    mask = np.zeros(job.raw.shape, np.uint8)
    mask[9:12, 2:7, 30:37] = 1
    path = write_volume(job.folder / "m.zarr/m", mask, resolution=[40, 4, 4], offset=[80, 8, 12])
    job.settings |= {"model": model("linear", gains=[0.5], biases=[0.5]), "mask": path}
    text, pixels = drawn(job)
    assert "voxel [10, 4, 34]" in text or "voxel [10, 4, 33]" in text
    assert "affs, channel 0: 0.5" in text
    assert having(pixels, MASKED).mean() > 0.2
    reply = job.cli("preview", "-o", job.folder / "other.png", "--at", "0,0,0")
    assert reply.code == 2
    assert "inside the mask" in reply.err


@pytest.mark.parametrize(
    ("name", "at", "message"),
    [
        ("p.png", "12,0,0", "from [0, 0, 0] to [11, 29, 39]"),
        ("p.png", "3,4", "the input is 3D"),
        ("p.png", "1.5,2,3", "whole voxels"),
        ("job.yaml", "[1, 2, 3]", "ends in .png"),
        ("missing/p.png", "1,2,3", "no folder"),
        ("raw.zarr/raw/p.png", "1,2,3", "would change the data"),
    ],
)
def test_refusals_write_nothing(job, name, at, message):
    job.settings["model"] = model("linear")
    assert job.config
    before = files_in(job.folder)
    reply = job.cli("preview", "-o", job.folder / name, "--at", at)
    assert reply.code == 2
    assert message in reply.err
    assert files_in(job.folder) == before


def test_a_model_that_gives_infinity_is_refused(job):
    job.raw[6, 3, 3] = 0
    job.set_raw(job.raw)
    job.settings["model"] = model("Logarithm")
    reply = job.cli("preview", "-o", job.folder / "p.png")
    assert reply.code == 2
    assert "NaN or infinity" in reply.err
