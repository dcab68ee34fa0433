"""`output.grid: input` stores the result on the first input's voxels."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import zarr
from funlib.geometry import Roi

import blockpredict
from blockpredict.config.loading import load_config
from blockpredict.engine.runners import interface
from blockpredict.errors import ConfigError
from blockpredict.geometry.regridding import AxisMap, Regridding, source_of
from blockpredict.jobs.drafts import Drafts
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.stored_plan import read_plan
from blockpredict.tasks.predict import tune, workload
from blockpredict.tasks.task import sources_of
from tests import nets
from tests.engine.test_planes import mean_of_planes, use_planes
from tests.jobs import noise, preview_of, write_volume
from tests.outputs.shades import assert_close, shades, use
from tests.reference import whole_pass
from tests.resampling import resample_whole
from tests.volumes import files

SIZE, WANTED = [40, 4, 4], [25, 4.6, 8]


def there_and_back(job, model):
    result = model(resample_whole(job.raw, SIZE, WANTED))
    return resample_whole(result, WANTED, SIZE, shape=job.raw.shape)


def use_shades(job, **output):
    use(job, grid="input", **output)
    job.settings["model"]["voxel_size"] = WANTED


def test_a_nets_result_is_resampled_back_inside_a_roi_and_a_mask(job, monkeypatch):
    monkeypatch.setattr(interface, "_BAND_VALUES", 1000)
    job.settings["model"]["voxel_size"] = WANTED
    job.settings["output"]["grid"] = "input"
    inside = noise(job.raw.shape, seed=2) > 50
    job.settings["mask"] = write_volume(
        job.folder / "mask.zarr", inside.astype(np.uint8), resolution=SIZE, offset=[80, 8, 12]
    )
    job.settings["roi"] = {"offset": [1, 3, 5], "shape": [11, 20, 35], "units": "voxels"}
    job.run()
    expected = there_and_back(job, lambda fed: whole_pass(nets.unet(), fed, (4, 6, 6), (1, 2, 2)))
    assert_close(job.stored(), (expected * inside)[:, 1:, 3:23, 5:], 1e-5)
    assert files.placement_of(job.output)[:2] == ((40, 4, 4), (120, 20, 32))
    assert job.cli("verify").code == 0
    said = "z times 0.625 (mean), y times 1.15 (linear), x times 2 (linear), onto the input's"
    assert said in " ".join(job.cli("plan").out.split())
    config = load_config(job.config)
    assert preview_of(config, [4, 16, 15]).at == (4, 16, 15)


def test_argmax_comes_after_resampling_also_with_flips(job):
    use_shades(job, argmax=True)
    job.settings["model"]["flips"] = ["x"]
    job.run()
    expected = there_and_back(job, shades)
    chosen = np.take_along_axis(expected, job.stored()[None].astype(int), 0)[0]
    assert_close(chosen, expected.max(0))
    assert len(np.unique(job.stored())) == 3


def test_redo_reaches_the_blocks_beside_an_edit(job):
    use_shades(job)
    job.run()
    job.raw[6, 16, 16] ^= 128  # the corner of a block
    job.set_raw(job.raw)
    job.run(redo=["6:7,16:17,16:17"])
    assert_close(job.stored(), there_and_back(job, shades))


def test_the_grid_is_the_finest_levels_though_a_coarser_one_is_read(job):
    coarse = noise((4, 16, 16), seed=1)
    levels = {
        "0": (noise((4, 31, 32)), [files.scale(9, 1, 1), files.translation(4.5, 0.5, 0.5)]),
        "1": (coarse, [files.scale(9, 2, 2), files.translation(4.5, 1, 1)]),
    }
    job.settings["input"] = str(files.write_ome(job.folder, levels, "zyx"))
    use_shades(job)
    job.settings["model"]["voxel_size"] = [2, 2]
    job.run()
    assert_close(job.stored(), resample_whole(shades(coarse), [2, 2], [1, 1], shape=(31, 32)))


def test_a_2d_image(job):
    image = noise((21, 30))
    path = write_volume(job.folder / "image.zarr", image)
    job.settings["input"] = {"path": path, "voxel_size": [0.5, 0.5], "units": "um"}
    del job.settings["blocks"]
    job.settings["model"] = {"factory": "torch.nn:Identity", "input_shape": [8, 8]}
    job.settings["model"] |= {"voxel_size": [750, 400], "units": "nm"}
    job.settings["output"]["grid"] = "input"
    job.run()
    fed = resample_whole(image, [500, 500], [750, 400]) / 255
    assert_close(job.stored()[0], resample_whole(fed, [750, 400], [500, 500], shape=image.shape))


def test_mixed_grids_and_affinities_are_refused(job):
    use_shades(job)
    job.settings["model"]["neighborhood"] = [[0, 0, -1]]
    with pytest.raises(ConfigError, match="affinities can't be resampled"):
        job.run()
    del job.settings["model"]["neighborhood"]
    job.settings["output"] = [job.settings["output"], str(job.folder / "other.zarr")]
    with pytest.raises(ConfigError, match="different values of `grid`"):
        job.run()


def unet_with_flips(fed, flips):
    """The mean over mirror images of whole passes. `flips` are negative axes."""
    mirrors = [m for n in range(len(flips) + 1) for m in itertools.combinations(flips, n)]
    passes = [whole_pass(nets.unet(), np.flip(fed, m), (4, 6, 6), (1, 2, 2)) for m in mirrors]
    return np.mean([np.flip(each, m) for each, m in zip(passes, mirrors, strict=True)], 0)


@pytest.mark.parametrize("seed", range(8))
def test_any_sizes_blocks_roi_and_mask_give_the_whole_volumes_result(job, seed):
    random = np.random.default_rng(seed)
    wanted = (random.choice([0.8, 1, 1.15, 2, 2.5], 3) * SIZE).round(3).tolist()
    flips = [[], [], [-1], [-3, -2]][seed % 4]
    job.settings["model"] |= {"voxel_size": wanted, "flips": ["zyx"[axis] for axis in flips]}
    job.settings["model"]["sweep"] = seed % 4 == 0
    job.settings["output"]["grid"] = "input"
    job.settings["blocks"]["shape"] = random.integers([5, 11, 15], [12, 30, 40]).tolist()
    begin, end = random.integers(0, [4, 9, 9]), job.raw.shape - random.integers(0, 3, 3)
    job.settings["roi"] = {"offset": begin.tolist(), "shape": (end - begin).tolist()}
    job.settings["roi"]["units"] = "voxels"
    inside = (noise((3, 3, 4), seed) > 100 * (seed > 3)).astype(np.uint8)
    job.settings["mask"] = write_volume(
        job.folder / "mask.zarr", inside, resolution=[160, 40, 40], offset=[80, 8, 12]
    )
    job.run()
    result = unet_with_flips(resample_whole(job.raw, SIZE, wanted), flips)
    expected = resample_whole(result, wanted, SIZE, shape=job.raw.shape)
    expected *= np.kron(inside, np.ones((4, 10, 10)))
    assert_close(job.stored(), expected[:, *map(slice, begin, end)], 1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_the_voxels_that_wanted_ones_use_are_those_that_change_them(seed):
    random = np.random.default_rng(seed)
    ratios = random.choice([Fraction(1), Fraction(23, 20), Fraction(2, 7), Fraction(3)], 3)
    maps = [AxisMap(ratio, Fraction(int(random.integers(-2, 3)), 3), 6) for ratio in ratios]
    roi = Roi((0, 1, 0), [max(1, math.ceil(6 / ratio) - 1) for ratio in ratios])
    regridding, wanted = Regridding(maps, roi), random.random(roi.shape) < 0.05
    assert regridding.source == source_of(maps, roi)
    size = regridding.source.size
    each_alone = regridding.apply(np.eye(size).reshape(size, *regridding.source.shape))
    assert np.array_equal(regridding.used_by(wanted).ravel(), each_alone[:, wanted].any(1))


def test_tiles_that_the_mask_spares_are_left_out_of_a_block_of_several_slabs(job, monkeypatch):
    monkeypatch.setattr(workload, "_SLAB_BYTES", 1e4)
    job.set_raw(noise((12, 120, 40)))
    use_shades(job)
    job.settings["model"]["input_shape"] = [4, 8, 8]
    job.settings["model"]["overlap"] = 0.25
    job.settings["blocks"]["shape"] = [12, 120, 40]
    job.settings["output"]["chunks"] = [4, 8, 40]
    inside = np.zeros(job.raw.shape, np.uint8)
    inside[0, ::9, 0] = inside[-1, ::7, -1] = inside[5, 50, 16] = 1
    job.settings["mask"] = write_volume(
        job.folder / "mask.zarr", inside, resolution=SIZE, offset=[80, 8, 12]
    )
    job.run()
    assert read_plan(RunFolder(job.run_folder)).slab_rows
    assert_close(job.stored(), there_and_back(job, shades) * inside, 1e-5)


def test_a_nets_own_scale_is_undone(job):
    job.settings["model"] = {"factory": "torch.nn:AvgPool3d", "args": {"kernel_size": 2}}
    job.settings["output"]["grid"] = "input"
    job.run()
    halved = resample_whole(job.raw, [1] * 3, [2] * 3) / 255
    assert_close(job.stored()[0], resample_whole(halved, [2] * 3, [1] * 3))


def test_another_input_need_cover_only_the_roi(job):
    other = noise((12, 30, 10), seed=1)
    placed = {"resolution": [40, 4, 8], "offset": [80, 8, 12], "units": ["nm"] * 3}
    job.settings["input"] = [str(job.input), write_volume(job.folder / "b.zarr", other, **placed)]
    use(job, "Difference", grid="input")
    job.settings["model"]["voxel_size"] = [8, 8]
    job.settings["roi"] = {"offset": [0, 0, 0], "shape": [12, 30, 20], "units": "voxels"}
    assert not blockpredict.plan(job.config).exact  # the last voxels lean on its padding
    job.settings["roi"]["shape"] = [12, 30, 19]
    assert blockpredict.plan(job.config).exact
    job.run()
    fed = resample_whole(job.raw[..., :20], [4, 4], [8, 8]) - resample_whole(other, [4, 8], [8, 8])
    assert_close(job.stored()[0], resample_whole(fed / 255, [8, 8], [4, 4])[..., :19])


@pytest.mark.parametrize("grids", list(itertools.product(["model", "input"], repeat=2)))
def test_a_chain_that_resamples_gives_in_a_roi_what_it_gives_on_the_whole_volume(job, grids):
    job.set_raw(noise((4, 120, 140)))
    net, middle, last = job.settings["model"], job.output, job.folder / "last.zarr"
    use(job)
    shading = job.settings.pop("model") | {"voxel_size": [40, 5, 8]}
    del job.settings["output"], job.settings["blocks"]
    job.settings["roi"] = {"offset": [1, 61, 71], "shape": [2, 9, 6], "units": "voxels"}
    job.settings["steps"] = {
        "a": {
            "model": shading,
            "input": job.settings.pop("input"),
            "output": {"path": str(middle), "grid": grids[0], "channels": [0]},
        },
        "b": {
            "model": net | {"voxel_size": [40, 3, 10], "flips": ["y"]},
            "input": str(middle),
            "output": {"path": str(last), "grid": grids[1]},
        },
    }
    job.run()
    size, made = [40, 5, 8], resample_whole(job.raw, SIZE, [40, 5, 8])
    if grids[0] == "input":
        size, made = SIZE, resample_whole(made, size, SIZE, shape=job.raw.shape)
    assert job.stored(middle).size < made.size / 2
    expected = unet_with_flips(resample_whole(made, size, [40, 3, 10]), [-2])
    if grids[1] == "input":
        expected = resample_whole(expected, [40, 3, 10], size, shape=made.shape)
    stored_size, offset = files.placement_of(last)[:2]
    begin = np.subtract(offset, [80, 8, 12]) / stored_size
    end = begin + job.stored(last).shape[1:]
    assert (begin * stored_size <= [40, 244, 284]).all()
    assert (end * stored_size >= [120, 280, 308]).all()
    assert_close(
        job.stored(last), expected[:, *map(slice, map(round, begin), map(round, end))], 1e-5
    )


def test_tune_times_the_output_grid(job, monkeypatch):
    monkeypatch.setattr(tune, "_LEAST_SECONDS", 0.01)
    use_shades(job)
    config = load_config(job.config)
    sources = sources_of(config)
    tuner = tune.Tuner(Drafts(sources).for_new_run(), sources, np.zeros(1, bool))
    assert next(tuner.trials(with_compile=False)).voxels_per_second > 0
    assert tuner.voxels == job.raw.size


@pytest.mark.parametrize("levels", [1, 2])
def test_redo_goes_through_a_chain_that_resamples(job, levels):
    use_shades(job, layout="ome", levels=levels, channels=[0])
    last, model = job.folder / "last.zarr", job.settings.pop("model")
    job.settings["steps"] = {
        "a": {"model": model} | {key: job.settings.pop(key) for key in ("input", "output")},
        "b": {
            "model": model | {"voxel_size": [40, 8, 8]},
            "input": str(job.output),
            "output": {"path": str(last), "grid": "input"},
        },
    }
    job.run()
    job.raw[6, 16, 32] ^= 128
    job.set_raw(job.raw)
    job.run(redo=["6:7,16:17,32:33"])
    halved = resample_whole(there_and_back(job, shades)[0], [4, 4], [8, 8])
    assert_close(job.stored(last)[0], resample_whole(halved, [8, 8], [4, 4]), 1e-5)


def test_workers_store_what_one_block_gives(job):
    use_shades(job)
    job.settings["workers"]["count"] = 2
    job.run(serial=False)
    in_blocks = job.stored()
    job.settings["blocks"]["shape"] = job.raw.shape
    job.run(overwrite=True)
    assert np.array_equal(job.stored(), in_blocks)


def test_planes_run_on_the_resampled_volume(job):
    use_planes(job, (5, 20, 22), ["yx", "zx", "zy"], voxel_size=[10, 10, 10], flips=["x"])
    job.settings["output"]["grid"] = "input"
    job.settings["blocks"]["shape"] = [3, 16, 16]
    job.run()
    result = mean_of_planes(resample_whole(job.raw, SIZE, [10] * 3), ["yx", "zx", "zy"], "x")
    assert_close(job.stored(), resample_whole(result, [10] * 3, SIZE, shape=job.raw.shape), 1e-5)


@pytest.mark.parametrize("wanted", [[50, 4.6, 4.6], [40, 32, 32], [13, 3, 3]])
def test_default_blocks_of_a_large_volume_waste_little(job, wanted):
    placed = {"resolution": [40, 3.97312, 3.97312]}
    zarr.create_array(
        str(job.input), shape=(4000, 9000, 9000), dtype="u1", attributes=placed, overwrite=True
    )
    del job.settings["blocks"]
    job.settings["model"]["voxel_size"] = wanted
    on_model_grid = blockpredict.plan(job.config).useful_arithmetic
    job.settings["output"]["grid"] = "input"
    assert blockpredict.plan(job.config).useful_arithmetic > 0.8 * on_model_grid
