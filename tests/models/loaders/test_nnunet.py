"""A results folder of nnU-Net v2 gives what its predictor does on the whole volume."""

import shutil
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from funlib.geometry import Roi
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import blockpredict
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.errors import RefusedError
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler
from blockpredict.geometry.regridding import AxisMap, Regridding, affected_by
from tests.jobs import noise, write_volume
from tests.models.loaders.nnunet_folders import REGIONS, Folder

SHAPE, SPACING, OTHER = (11, 21, 26), (2, 1, 1), (1.7, 1.3, 0.8)
ALL_SCHEMES = tuple(f"{name}Normalization" for name in ("CT", "RescaleTo01", "RGBTo01", "ZScore"))


def set_up(job, voxel_size=SPACING, shape=SHAPE, **options):
    folder = Folder(job.folder / "trained", **options)
    job.raw, job.voxel_size = noise((len(folder.schemes), *shape)), voxel_size
    if folder.masked:
        job.raw[:, :, :7, :9] = 0
    write_input(job)
    job.settings |= {"model": {"file": str(folder.path)}, "blocks": {"shape": [7, 13, 15]}}
    return folder


def write_input(job):
    write_volume(job.input, job.raw, resolution=job.voxel_size, units=["um"] * 3)


def assert_labels(job, folder, logits, stored=None):
    """Only a voxel whose label changes with the rounding of its logits may differ."""
    labels, stored = folder.labels(logits), job.stored() if stored is None else stored
    nudges = [sign * 1e-4 * row[:, None, None, None] for row in np.eye(3) for sign in (1, -1)]
    is_clear = np.all([folder.labels(logits + nudge) == labels for nudge in nudges], 0)
    assert stored.dtype == np.uint8 and is_clear.mean() > 0.97 and len(np.unique(labels)) > 1
    np.testing.assert_array_equal(stored[is_clear], labels[is_clear])


CASES = {
    "mirrored folds": {"mirrors": (0, 1, 2), "folds": (0, 3)},
    "resampled": {"voxel_size": OTHER},
    "thick sections": {"voxel_size": (3.7, 0.9, 1.1)},
    "thick in the model": {"voxel_size": (2.3, 1.2, 1.2), "spacing": (3.5, 1.0, 1.0)},
    "transposed": {"voxel_size": OTHER, "order": (2, 0, 1), "mirrors": (0, 1)},
    "smaller than a patch": {"shape": (5, 9, 26), "mirrors": (0, 1, 2)},
    "every scheme": {"voxel_size": OTHER, "schemes": ALL_SCHEMES},
    "raw values": {"schemes": ("NoNormalization",)},
    "masked": {"voxel_size": OTHER, "masked": True, "schemes": ALL_SCHEMES[::3]},
    "regions": {"voxel_size": OTHER, **REGIONS},
    "2d": {"voxel_size": OTHER, "patch": (12, 16), "spacing": (1.0, 1.0), "mirrors": (0, 1)},
    "2d, transposed": {"patch": (12, 16), "spacing": (1.2, 0.9), "order": (0, 2, 1)},
    "2d across y": {"patch": (8, 16), "spacing": (1.5, 1.0), "order": (1, 0, 2), "mirrors": (0,)},
    "residual": {"net": "ResidualEncoderUNet", "trainer": "nnUNetTrainer_250epochs_NoMirroring"},
    "batch norm": {"trainer": "nnUNetTrainerBN", "folds": ("all",)},
}


@pytest.mark.parametrize("case", CASES)
def test_labels_and_probabilities_are_those_of_the_whole_volume(job, case):
    folder, values = set_up(job, **CASES[case]), job.output.with_name("values")
    job.settings["output"] = [str(job.output), {"path": str(values), "channels": [2, 0]}]
    job.run()
    logits = folder.logits(job.raw, job.voxel_size)
    wanted = torch.tensor(logits).sigmoid() if folder.regions else torch.tensor(logits).softmax(0)
    np.testing.assert_allclose(job.stored(values), wanted[[2, 0]], atol=2e-5)
    assert_labels(job, folder, logits)


def test_a_roi_and_a_mask_change_nothing_with_real_workers(job):
    folder = set_up(job, OTHER, masked=True, **REGIONS)
    inside = noise(SHAPE, seed=1) > 100
    inside[:, :12] = False
    mask = write_volume(job.folder / "mask.zarr", inside, resolution=OTHER, units=["um"] * 3)
    job.settings["roi"] = {"offset": [2, 3, 5], "shape": [8, 17, 19], "units": "voxels"}
    job.settings["mask"] = mask
    job.run(serial=False)
    logits = np.where(inside, folder.logits(job.raw, OTHER), -1)
    assert_labels(job, folder, logits[:, 2:10, 3:20, 5:24])


def test_an_edit_is_redone_wherever_the_spline_carries_it(job):
    folder = set_up(job, OTHER, shape=(8, 10, 120), schemes=("CTNormalization",))
    job.settings["output"]["activation"] = "none"
    job.run()
    job.raw[..., 58:60] = 255
    write_input(job)
    assert job.run(redo="0:8,0:10,58:60")
    np.testing.assert_allclose(job.stored(), folder.logits(job.raw, OTHER), atol=2e-5)


def test_plan_preview_verify_and_a_resume_work(job):
    folder = set_up(job, (3.7, 0.9, 1.1), folds=(0, 1), **REGIONS)
    planned = job.cli("plan").text
    assert all(word in planned for word in ("nnU-Net", "(nearest)", "(cubic)", "as in training"))
    assert job.cli("preview", "--output", job.folder / "preview.png").code == 0
    job.run()
    assert job.cli("verify", "--all").code == 0
    job.settings["model"]["folds"] = [1, 0]
    assert blockpredict.plan(job.config).complete
    job.settings["model"]["folds"] = 1
    with pytest.raises(RefusedError, match="hash of the model"):
        job.run()
    job.run(overwrite=True)
    assert_labels(job, folder, folder.logits(job.raw, job.voxel_size, folds=[1]))
    folder.dataset["regions_class_order"] = [1, 2, 3]
    folder.save()
    with pytest.raises(RefusedError, match="hash of the model"):
        job.run()


def test_a_step_before_it_covers_the_whole_volume(job):
    folder, copy = (
        set_up(job, shape=(8, 12, 110), schemes=("NoNormalization",)),
        job.folder / "c.zarr",
    )
    first = {"input": {"path": str(job.input), "normalize": "none"}, "output": str(copy)}
    job.settings = {
        "workers": job.settings["workers"],
        "roi": {"offset": [0, 0, 50], "shape": [8, 12, 9], "units": "voxels"},
        "steps": {
            "copy": {"model": {"factory": "torch.nn:Identity"}, **first},
            "labels": {
                "model": job.settings["model"],
                "input": str(copy),
                "output": str(job.output),
            },
        },
    }
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, SPACING)[..., 50:59])


def test_the_config_overrides_the_folder(job):
    folder = set_up(job, (2000, 1000, 1000), mirrors=(0, 1, 2), schemes=("CTNormalization",))
    job.settings["model"] |= {"flips": [], "units": "mm"}
    job.settings["input"]["normalize"] = {"from": [0, 255], "to": [0, 1]}
    job.run()
    folder.mirrors, folder.schemes = (), ("RGBTo01Normalization",)
    assert_labels(job, folder, folder.logits(job.raw, SPACING))


def test_a_net_from_files_with_no_spacing_ignores_that_of_the_input(job):
    folder = set_up(job, (40, 4, 4), spacing=(1.0, 1.0, 1.0), reader="Tiff3DIO")
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, (1, 1, 1)))
    job.settings["model"]["voxel_size"] = [40, 5, 5]
    job.run(overwrite=True)
    folder.spacing = (40, 5, 5)
    assert_labels(job, folder, folder.logits(job.raw, job.voxel_size))


def test_a_2d_image_gives_2d_labels(job):
    options = {"patch": (12, 16), "spacing": (1.0, 1.0), "reader": "NaturalImage2DIO"}
    folder = set_up(job, shape=(1, 21, 26), mirrors=(0, 1), **options)
    write_volume(job.input, job.raw[0, 0])
    job.settings["blocks"] = {}
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, (999, 1, 1)), job.stored()[None])


def test_old_plans_describe_the_same_net(job):
    folder = set_up(job)
    described = folder.configuration.pop("architecture")["arch_kwargs"]
    folder.configuration |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 6,
        "n_conv_per_stage_encoder": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "pool_op_kernel_sizes": described["strides"],
        "conv_kernel_sizes": described["kernel_sizes"],
    }
    folder.save()
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, SPACING))


def test_an_unknown_trainer_is_refused_until_it_is_vouched_for(job):
    folder = set_up(job, trainer="nnUNetTrainerUMamba")
    with pytest.raises(RefusedError, match="the trainer nnUNetTrainerUMamba"):
        job.run()
    job.settings["model"]["trainer"] = "nnUNetTrainer"
    job.run()
    assert_labels(job, folder, folder.logits(job.raw, SPACING))


def test_a_checkpoint_runs_no_code(job):
    class Touches:
        def __reduce__(self):
            return Path.touch, (job.folder / "touched",)

    file = set_up(job).path / "fold_0" / "checkpoint_final.pth"
    torch.save(torch.load(file, weights_only=False) | {"logging": Touches()}, file)
    assert blockpredict.plan(job.config).model == "3D nnU-Net"
    assert not (job.folder / "touched").exists()


def _plans(**changes):
    return lambda job, folder: folder.configuration.update(changes)


def _net(**changes):
    return lambda job, folder: folder.configuration["architecture"]["arch_kwargs"].update(changes)


def _config(section, **changes):
    return lambda job, folder: job.settings[section].update(changes)


REFUSALS = {
    "the cascade own, which takes the labels of 3d_lowres": _plans(previous_stage="3d_lowres"),
    "preprocesses with Mine": _plans(preprocessor_name="Mine"),
    "normalises with Mine": _plans(normalization_schemes=["Mine"]),
    "resamples with resample_torch_fornnunet": _plans(
        resampling_fn_data="resample_torch_fornnunet"
    ),
    "has the layer mine.Swish": _net(nonlin="mine.Swish"),
    "has the net mine.Net": _plans(
        architecture={"network_class_name": "mine.Net", "arch_kwargs": {}}
    ),
    "Restore the plans.json": _net(features_per_stage=[4, 8]),
    "KeyError: 'spacing'": lambda job, folder: folder.configuration.pop("spacing"),
    "has no fold_N": lambda job, folder: shutil.rmtree(folder.path / "fold_0"),
    "model.folds has 4.*Choose from 0": _config("model", folds=[0, 4]),
    "Give .*trained, and choose its folds": lambda job, folder: job.settings.update(
        model={"file": str(folder.path / "fold_0")}
    ),
    "takes 1 channel.*has 2": _config("input", channels=[0, 0]),
    "takes one input": lambda job, folder: job.settings.update(input=[str(job.input)] * 2),
    "input.resample is set": _config("input", resample="nearest"),
    "denormalize is set": _config("output", denormalize=True),
    "a factor of 1000": _config("model", units="mm"),
    "no voxel size in its metadata": lambda job, folder: write_volume(job.input, job.raw),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(job, message):
    folder = set_up(job)
    REFUSALS[message](job, folder)
    folder.save()
    with pytest.raises(RefusedError, match=message):
        job.run()
    assert not job.output.exists()


def test_the_missing_extra_is_named(job, monkeypatch):
    set_up(job)
    monkeypatch.setitem(sys.modules, "dynamic_network_architectures.architectures.unet", None)
    with pytest.raises(RefusedError, match="`nnunet` extra"):
        job.run()


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from([1, 3]), st.data())
def test_splines_are_scipys_in_any_region(old, new, order, data):
    values = noise((1, 1, 1, old)).astype(float)
    wanted = ndimage.zoom(values[0, 0, 0], new / old, order=order, mode="nearest", grid_mode=True)
    maps = [AxisMap(Fraction(1), Fraction(0), 1)] * 2
    maps.append(AxisMap(Fraction(old, new), Fraction(0), old, order))
    begin = data.draw(st.integers(0, new - 1))
    roi = Roi((0, 0, begin), (1, 1, data.draw(st.integers(1, new - begin))))
    regridding = Regridding(maps, roi)
    found = regridding.apply(values[:, *regridding.source.to_slices()])
    np.testing.assert_allclose(found[0, 0, 0], wanted[begin : roi.end[2]], atol=1e-3)
    for index in (regridding.source.begin[2], regridding.source.end[2] - 1):
        assert affected_by(maps, Roi((0, 0, index), (1, 1, 1))).intersects(roi)


def test_windows_are_spread_evenly():
    tiler = AxisTiler(AxisGeometry(min_size=64, max_size=64, spreads=True), 110, overlap=0.5)
    assert [span.start for span in tiler.spans(0, 110, 64)] == [0, 23, 46]
    assert [span.start for span in tiler.spans(64, 65, 64)] == [23, 46]


@pytest.mark.parametrize("affine", [True, False])
def test_instance_norm_stays_in_channels_last_and_keeps_its_digits(affine):
    layer = torch.nn.InstanceNorm3d(5, affine=affine).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.uniform_(-2, 2)
    x = (torch.randn(2, 5, 40, 50, 60) + 30).contiguous(memory_format=torch.channels_last_3d)
    with fast_convolutions(torch.device("cpu")):
        found = layer(x)
    assert found.is_contiguous(memory_format=torch.channels_last_3d)
    np.testing.assert_allclose(found, layer.double()(x.double()), atol=5e-5)
