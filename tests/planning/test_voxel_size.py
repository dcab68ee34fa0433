"""Jobs whose model has another voxel size than the input."""

import numpy as np
import pytest

import blockpredict
from blockpredict.config.loading import load_config
from blockpredict.errors import ConfigError, ResumeError
from tests import nets
from tests.jobs import noise, preview_of, write_volume
from tests.outputs.shades import assert_close, shades, unfinish, use
from tests.reference import whole_pass
from tests.resampling import resample_whole
from tests.volumes import files

SIZE, WANTED = [40, 4, 4], [25, 4.6, 8]


def use_at(job, size=WANTED, name="Shades", **model):
    use(job, name)
    job.settings["model"] |= {"voxel_size": size, **model}


def test_a_net_sees_the_resampled_volume_and_its_output_overlays_the_input(job):
    job.settings["model"] |= {"voxel_size": [0.025, 0.0046, 0.008], "units": "um"}
    job.run()
    fed = resample_whole(job.raw, SIZE, WANTED)
    assert_close(job.stored(), whole_pass(nets.unet(), fed, (4, 6, 6), (1, 2, 2)), 1e-5)
    assert files.placement_of(job.output)[:2] == ((25, 4.6, 8), (80, 8, 12))
    assert job.cli("verify").code == 0
    assert "z times 1.6 (linear), y times 0.8696 (mean), x times 0.5 (mean)" in " ".join(
        job.cli("plan").out.split()
    )


@pytest.mark.parametrize(
    "roi",
    [
        {"offset": [2, 7, 5], "shape": [3, 10, 20], "units": "voxels"},
        {"offset": [160, 36, 32], "shape": [120, 40, 80], "units": "world"},
        {"offset": [155, 35.6, 28], "shape": [125, 41.4, 88], "units": "world"},
    ],
)
def test_roi_mask_and_preview_keep_their_places(job, roi):
    use_at(job)
    left = (np.arange(40) < 16) * np.ones((12, 30, 1), np.uint8)
    mask = write_volume(job.folder / "mask.zarr", left, resolution=SIZE, offset=[80, 8, 12])
    job.settings |= {"roi": roi, "mask": mask}
    job.run()
    expected = shades(resample_whole(job.raw, SIZE, WANTED)) * (np.arange(20) < 8)
    assert_close(job.stored(), expected[:, 3:8, 6:15, 2:13])
    assert files.placement_of(job.output)[1] == (155, 35.6, 28)
    config = load_config(job.config)
    assert preview_of(config, [4, 16, 15]).at == (4, 16, 15)


def test_the_coarsest_level_that_is_fine_enough_is_read(job):
    levels = {
        str(n): (
            noise((4, 32 // f, 32 // f), n),
            [files.scale(9, f, f), files.translation(4.5, f / 2, f / 2)],
        )
        for n, f in enumerate([1, 2, 4])
    }
    job.settings["input"] = str(files.write_ome(job.folder, levels, "zyx"))
    use_at(job, [3, 4])
    assert "level 1 is read" in blockpredict.plan(job.config).input.resampling
    job.run()
    assert_close(job.stored(), shades(resample_whole(levels["1"][0], [2, 2], [3, 4])))
    assert files.placement_of(job.output)[:2] == ((9, 3, 4), (0, 0, 0))


def test_inputs_of_different_sizes_meet_on_the_first_ones_grid(job):
    other = noise((12, 61, 21), seed=1)  # begins a quarter of the model's voxel earlier in y
    placed = {
        "resolution": [0.04, 0.002, 0.008],
        "offset": [0.08, 0.006, 0.004],
        "units": ["um"] * 3,
    }
    job.settings["input"] = [
        {"path": str(job.input), "resample": "nearest"},
        write_volume(job.folder / "b.zarr", other, **placed),
    ]
    use_at(job, [8, 8], "Difference")
    job.run()
    second = resample_whole(other[:, 1:, 1:], [2, 8], [8, 8])
    assert_close(job.stored()[0], (job.raw[:, 1::2, 1::2] - second) / 255)


def test_a_resume_notices_changes_and_redo_takes_voxels_of_the_input(job):
    use_at(job, [20, 2, 8])
    job.run()
    unfinish(job, [0])
    use_at(job, [20, 2, 4])
    with pytest.raises(ResumeError, match=r"model\.voxel_size was"):
        job.run()
    use_at(job, [20, 2, 8])
    job.run()
    job.raw[5, 23, 39] += 1  # its last section and row end blocks of the model's grid
    job.set_raw(job.raw)
    with pytest.raises(ResumeError, match="have changed"):
        job.run()
    job.run(redo=["5:6,23:24,39:40"])
    assert_close(job.stored(), shades(resample_whole(job.raw, SIZE, [20, 2, 8])))


def test_each_time_point_is_resampled(job):
    series = noise((2, 4, 6, 8))
    path = write_volume(job.folder / "t.zarr", series)
    job.settings["input"] = {"path": path, "axes": "tzyx", "voxel_size": SIZE, "time": "all"}
    use_at(job)
    job.run()
    assert_close(job.stored(), np.stack([shades(resample_whole(t, SIZE, WANTED)) for t in series]))
    assert job.cli("verify").code == 0


def test_a_chain_shares_a_roi_unless_a_later_step_may_read_a_coarser_level(job):
    use(job)
    model, last = job.settings.pop("model"), job.folder / "last.zarr"
    job.settings["roi"] = {"offset": [2, 7, 5], "shape": [3, 10, 20], "units": "voxels"}
    first = {key: job.settings.pop(key) for key in ("input", "output")}
    first["output"] |= {"layout": "ome", "levels": 2}
    second = {"input": {"path": f"{job.output}/s0", "channels": [0]}, "output": str(last)}
    job.settings["steps"] = {
        "a": first | {"model": model | {"voxel_size": WANTED}},
        "b": second | {"model": model | {"voxel_size": SIZE}},
    }
    assert "can't share the roi" in " ".join(job.cli("run", "--serial").text.split())
    job.settings["steps"]["b"]["model"] = model
    job.run()
    assert_close(job.stored(last)[0], resample_whole(job.raw, SIZE, WANTED)[3:8, 6:15, 2:13] / 255)


@pytest.mark.parametrize(
    ("model", "attributes", "words"),
    [
        ({"units": "um"}, {"resolution": SIZE, "units": ["nm"] * 3}, "a factor of 2000"),
        ({"units": "nm"}, {"resolution": SIZE}, "Set input.units"),
        ({"units": "parsec"}, {"resolution": SIZE}, "model.units is `parsec`"),
        ({}, {}, "Set input.voxel_size"),
    ],
)
def test_sizes_that_cannot_be_related_are_refused(job, model, attributes, words):
    write_volume(job.input, job.raw, **attributes)
    use_at(job, **model)
    with pytest.raises(ConfigError, match=words):
        job.run()
