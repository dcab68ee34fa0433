"""An output at `precomputed://`."""

import json
import shutil

import numpy as np
import pytest
import tensorstore as ts
from funlib.geometry import Roi

from blockpredict.cli import invoke
from blockpredict.config import VolumeConfig
from blockpredict.config.loading import load_config
from blockpredict.errors import ConfigError, OutputError
from blockpredict.formats.precomputed import export as precomputed_export
from blockpredict.formats.precomputed.writing import PrecomputedVolume
from blockpredict.volumes.opening import open_volume
from tests.jobs import files_in, noise, write_volume
from tests.outputs.shades import assert_close, shades, stored_record, use


@pytest.fixture
def volume(job):
    job.set_raw(noise((5, 20, 37)), offset=[80, 8, -24])
    job.settings["blocks"]["shape"] = [5, 20, 16]
    use(job, path="precomputed://result", chunks=[5, 10, 8])
    return job.folder / "result"


def scale(volume, level=0):
    spec = {"driver": "neuroglancer_precomputed", "kvstore": f"file://{volume}/"}
    return ts.open(spec | {"scale_index": level}).result()


def assert_exact(job, volume):
    assert_close(scale(volume).read().result().T, shades(job.raw))


def test_each_level_has_its_voxels_and_its_place(job, volume):
    use(job, levels=2)
    assert job.run()[0].path == str(volume)
    assert_exact(job, volume)
    coarse = job.stored(job.folder / "result.precomputed.blockpredict/s1")
    np.testing.assert_array_equal(scale(volume, 1).read().result().T, coarse)
    scales = json.loads((volume / "info").read_text())["scales"]
    assert [each["resolution"] for each in scales] == [[4, 4, 40], [8, 8, 40]]
    assert [each["voxel_offset"] for each in scales] == [[-6, 2, 2], [-3, 1, 2]]
    raw = np.fromfile(volume / "s0/-6-2_2-12_2-7", "<f4").reshape(3, 5, 10, 8)
    assert_close(raw, shades(job.raw)[:, :, :10, :8])
    assert job.status()["complete"]
    assert job.run().computed == 0
    assert invoke(["status", str(volume)]) == invoke(["verify", f"precomputed://{volume}"]) == 0


def test_labels_of_an_image_in_micrometres(job, volume):
    job.set_raw(noise((20, 37)), resolution=[0.5, 0.5], offset=[0, 1], units=["um"] * 2)
    del job.settings["blocks"], job.settings["output"]["chunks"]
    use(job, argmax=True)
    job.run()
    np.testing.assert_array_equal(scale(volume).read().result().T[0, 0], shades(job.raw).argmax(0))
    info = json.loads((volume / "info").read_text())
    assert (info["type"], info["scales"][0]["resolution"][:2]) == ("segmentation", [500, 500])


@pytest.mark.parametrize(("lost", "blocks"), [("info", 1), ("s0", 4), ("", 4)])
def test_what_was_deleted_is_copied_again(job, volume, lost, blocks):
    job.run()
    (volume / lost).unlink() if lost == "info" else shutil.rmtree(volume / lost)
    assert not job.status()["complete"]
    assert job.run().computed == blocks
    assert_exact(job, volume)


def test_a_lost_chunk_is_copied_again_with_its_block_alone(job, volume):
    use(job, levels=2)
    job.run()
    (volume / "s0/10-18_12-22_2-7").unlink()
    assert not job.status()["complete"]
    assert job.run().computed == 2  # and `info`
    assert_exact(job, volume)


def test_a_block_that_the_mask_comes_to_leave_out_is_set_to_zero(job, volume):
    mask, placement = (
        np.ones(job.raw.shape, np.uint8),
        {"resolution": [40, 4, 4], "offset": [80, 8, -24]},
    )
    job.settings["mask"] = write_volume(job.folder / "m.zarr/m", mask, **placement)
    job.run()
    mask[..., 32:] = 0
    write_volume(job.folder / "m.zarr/m", mask, **placement)
    assert job.run(redo="mask").computed == 3  # the block, its copy and `info`
    assert_close(scale(volume).read().result().T, shades(job.raw) * mask)


def test_a_dumped_config_is_the_same_job(job, volume):
    config = load_config(job.config)
    output = config.output[0]
    assert (output.path, output.format) == (str(volume), "precomputed")
    assert output.blocks_path == f"{volume}.precomputed.blockpredict"
    assert load_config(config.model_dump(mode="json")) == load_config(config) == config


def test_redo_and_verify_reach_the_volume(job, volume):
    job.run()
    job.raw[:, :, :4] = 7
    job.set_raw(job.raw, offset=[80, 8, -24])
    assert job.cli("run", "--serial", "--redo", "0:5,0:20,0:4").code == 0
    assert_exact(job, volume)
    assert job.cli("verify", "--all", "--sample", "0").code == 0
    (volume / "s0/26-31_2-12_2-7").write_bytes(b"torn, at the edge")
    assert job.cli("verify", "--all", "--sample", "0", "--repair").code != 0
    job.run()
    assert_exact(job, volume)


def test_only_our_own_volume_is_replaced_and_only_with_overwrite(job, volume):
    use(job, levels=2)
    job.run()
    (volume / "info").write_text('{"mesh": "mesh"}')
    with pytest.raises(OutputError, match="was edited"):
        job.run()
    use(job, levels=1)
    job.run(overwrite=True)
    assert_exact(job, volume)
    assert not (volume / "s1").exists()
    (volume / ".blockpredict.json").unlink()
    before = files_in(volume)
    with pytest.raises(OutputError, match="left alone"):
        job.run(overwrite=True)
    assert files_in(volume) == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dtype": "float16"}, "format lacks"),
        ({"levels": 3}, "whole voxels"),
        ({"path": "precomputed://gs://bucket/a"}, "local folder"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(job, volume, settings, cause):
    use(job, **settings)
    with pytest.raises(ConfigError, match=cause):
        job.run()
    assert not list(job.folder.glob("result*"))


def test_a_time_series_is_refused(job, volume):
    job.set_raw(noise((2, 1, 5, 20, 37)))
    job.settings["input"] |= {"axes": "tczyx", "time": "all"}
    with pytest.raises(ConfigError, match="time axis"):
        job.run()


def test_a_stopped_export_has_no_info_and_resumes(job, volume, monkeypatch):
    job.run()
    job.raw[:] = job.raw[::-1].copy()
    job.set_raw(job.raw, offset=[80, 8, -24])
    write = precomputed_export._Copier._write

    def fill_the_disk(self, roi, values):
        if roi.begin[2] == 32:
            raise ValueError("No space left on device")
        write(self, roi, values)

    with monkeypatch.context() as patch:
        patch.setattr(precomputed_export._Copier, "_write", fill_the_disk)
        assert "Free some space" in job.cli("run", "--serial", "--redo", "0:5,0:20,0:37").text
    assert not (volume / "info").exists()
    assert not job.status()["complete"]
    assert job.run().computed <= 4  # no block of the model
    assert_exact(job, volume)


def test_blocks_outside_the_mask_are_zeros_and_have_files(job, volume):
    mask = np.ones(job.raw.shape, np.uint8)
    mask[..., 16:] = 0
    placement = {"resolution": [40, 4, 4], "offset": [80, 8, -24]}
    job.settings["mask"] = write_volume(job.folder / "m.zarr/m", mask, **placement)
    job.run()
    assert_close(scale(volume).read().result().T, shades(job.raw) * mask)
    assert len(list((volume / "s0").iterdir())) == 2 * 5


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_wide_labels_keep_their_values(job, volume, dtype):
    use(job, argmax=True)
    job.run()
    plan = stored_record(job).plan
    output = plan.outputs[0].model_copy(update={"dtype": dtype, "path": str(job.folder / "wide")})
    plan = plan.model_copy(update={"outputs": (output,)})
    wide = PrecomputedVolume(plan, output)
    labels = np.iinfo(dtype).max - job.raw[np.newaxis].astype(dtype)
    wide.open_scale(0).write(labels).result()
    wide.write_info()
    np.testing.assert_array_equal(scale(wide.path).read().result().T, labels)


def test_it_overlays_its_input_when_it_is_read_back(job, volume):
    job.settings["roi"] = {"offset": [1, 4, 8], "shape": [3, 12, 20], "units": "voxels"}
    job.run()
    (volume / "s0/2-10_6-16_3-6_0a1b.__lock").write_bytes(b"of a killed worker")
    back = open_volume(VolumeConfig(path=f"precomputed://{volume}"), "input")
    assert (back.info.voxel_size, back.info.offset) == ((40, 4, 4), (120, 24, 8))
    assert_close(back.read(Roi((0, 0, 0), (3, 12, 20))), shades(job.raw)[:, 1:4, 4:16, 8:28])


def test_the_cache_does_not_vouch_for_a_deleted_volume(job, volume):
    job.settings["for_each"] = {"name": ["a"]}
    use(job, path="precomputed://results/{name}")
    for _ in range(2):
        assert job.cli("run", "--serial").code == 0
        assert_exact(job, job.folder / "results/a")
        assert list(job.folder.glob("results/a.*/.blockpredict/.completion.json"))
        shutil.rmtree(job.folder / "results/a")


@pytest.mark.parametrize("path", ["result", "precomputed://result", "result/s0"])
def test_a_step_is_told_to_read_the_blocks_and_can(job, volume, path):
    use(job, channels=[0])
    first = {key: job.settings.pop(key) for key in ("input", "output")}
    job.settings["steps"] = {"one": first, "two": {"input": path, "output": "b.zarr/b"}}
    assert "Read its blocks instead" in " ".join(job.cli("run", "--serial").text.split())
    if path == "result":
        job.settings["steps"]["two"]["input"] = "result.precomputed.blockpredict"
        assert job.cli("run", "--serial").code == 0
        assert_close(job.stored(job.folder / "b.zarr/b"), shades(job.raw))


def test_the_input_is_never_replaced(job, volume):
    job.run()
    job.settings["input"]["path"] = str(volume)
    with pytest.raises(OutputError, match="overlaps the input"):
        job.run(overwrite=True)
    assert_exact(job, volume)
