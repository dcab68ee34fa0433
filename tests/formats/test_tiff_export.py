"""An output named like a TIFF file."""

import os
import shutil

import numpy as np
import pytest
import tifffile
from bioio import BioImage

from blockpredict.cli import invoke
from blockpredict.errors import ConfigError, OutputError, StopRunError
from blockpredict.formats.tiff import export as tiff_export
from blockpredict.formats.tiff import writing as ome_tiff
from tests.jobs import files_in, noise
from tests.outputs.shades import assert_close, shades, use


@pytest.fixture
def file(job):
    job.set_raw(noise((5, 20, 37)))
    job.settings["blocks"]["shape"] = [5, 20, 20]
    use(job, path="result.ome.tif")
    return job.folder / "result.ome.tif"


def read(file):
    """Return the voxels as t, c, z, y, x, and OME's `Pixels`."""
    with tifffile.TiffFile(file) as tiff:
        assert tiff.pages[0].is_tiled == (".ome." in file.name)
        series = tiff.series[0]
        assert series.get_axes(False) == "TCZYXS"
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        return series.asarray().reshape(series.get_shape(False)[:-1]), pixels


def assert_exact(job, file):
    assert_close(read(file)[0][0], shades(job.raw))


def test_it_holds_the_voxels_with_their_size_and_names(job, file, monkeypatch):
    monkeypatch.setattr(ome_tiff, "_TILE_SIDE", 16)
    monkeypatch.setattr(ome_tiff, "PIECE_BYTES", 2 * 16 * 16 * 12)
    names = ["a <b>", "β & c", "d"]
    use(job, channel_names=names)
    planned = " ".join(job.cli("plan").text.split())
    assert "result.ome.tif (made from blocks" in planned
    assert job.run()[0].path == str(file)
    assert_exact(job, file)
    pixels = read(file)[1]
    assert [pixels[f"PhysicalSize{axis}"] for axis in "ZYX"] == [40, 4, 4]
    assert pixels["PhysicalSizeXUnit"] == "nm"
    assert [channel["Name"] for channel in pixels["Channel"]] == names
    assert job.status()["complete"]
    assert job.run().computed == 0
    assert invoke(["status", str(file)]) == 0


def test_bioio_reads_it(job, file):
    use(job, channel_names=["a", "b", "c"])
    job.run()
    image = BioImage(file)
    assert_close(image.get_image_data("CZYX"), shades(job.raw))
    assert image.physical_pixel_sizes == (40, 4, 4)
    assert image.channel_names == ["a", "b", "c"]


@pytest.mark.parametrize("shape", [(20, 37), (3, 20, 1)])
def test_labels_of_flat_inputs(job, file, shape):
    sizes = {"resolution": [2] * len(shape), "offset": [0] * len(shape)}
    job.set_raw(noise(shape), **sizes, units=["um"] * len(shape))
    del job.settings["blocks"]
    use(job, argmax=True)
    labels = job.run()[0].array[:]
    voxels, pixels = read(file)
    np.testing.assert_array_equal(voxels[0, 0], labels.reshape(-1, *shape[-2:]))
    assert len(np.unique(voxels)) == 3
    assert pixels["PhysicalSizeXUnit"] == "\N{MICRO SIGN}m"


def test_all_time_points_are_in_one_file(job, file):
    job.set_raw(noise((2, 1, 5, 20, 37)))
    job.settings["input"] |= {"axes": "tczyx", "time": "all"}
    job.run()
    assert_close(read(file)[0], np.stack([shades(each[0]) for each in job.raw]))
    assert job.status()["complete"]


def test_a_failed_export_leaves_no_file_and_is_all_that_is_repeated(job, file, monkeypatch):
    def fill_the_disk(plan, output, draft, read):
        draft.write_bytes(b"II*\0")
        assert not file.exists()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StopRunError, match="No space"):
        patch.setattr(tiff_export, "write_ome_tiff", fill_the_disk)
        job.run()
    assert not file.exists()
    assert not job.status()["complete"]
    (job.folder / f".{file.name}.0a1b2c.part").write_bytes(b"of a killed worker")
    assert job.run().computed == 1
    assert_exact(job, file)
    assert not list(job.folder.glob(".*.part"))


def test_a_deleted_or_replaced_file_is_not_complete(job, file):
    job.run()
    os.utime(file, (1, 1))  # as in a copy of the folder
    assert job.status()["complete"]
    file.unlink()
    assert not job.status()["complete"]
    assert job.run().computed == 1
    assert_exact(job, file)
    theirs = bytes(file.stat().st_size)
    file.write_bytes(theirs)
    assert not job.status()["complete"]
    with pytest.raises(OutputError, match="not the file that this run wrote"):
        job.run()
    assert file.read_bytes() == theirs
    job.run(overwrite=True)
    assert_exact(job, file)


def test_a_users_file_is_replaced_only_with_overwrite(job, file):
    file.write_bytes(b"theirs")
    job.config  # noqa: B018 (writes it)
    before = files_in(job.folder)
    with pytest.raises(OutputError, match="--overwrite"):
        job.run()
    assert files_in(job.folder) == before
    job.run(overwrite=True)
    assert_exact(job, file)


def test_a_file_that_appears_during_the_run_is_left_alone(job, file, monkeypatch):
    def overtaken(*arguments):
        ome_tiff.write_ome_tiff(*arguments)
        file.write_bytes(b"theirs")

    monkeypatch.setattr(tiff_export, "write_ome_tiff", overtaken)
    with pytest.raises(StopRunError, match="appeared during the run"):
        job.run()
    assert file.read_bytes() == b"theirs"


def test_the_input_is_never_replaced(job, file):
    tifffile.imwrite(file, job.raw, photometric="minisblack")
    job.settings["input"]["path"] = str(file)
    with pytest.raises(OutputError, match="overlaps the input"):
        job.run(overwrite=True)
    np.testing.assert_array_equal(tifffile.imread(file), job.raw)


def test_redo_and_verify_reach_the_file(job, file):
    job.run()
    job.raw[:, :, :4] = 7
    job.set_raw(job.raw)
    assert job.cli("run", "--serial", "--redo", "0:5,0:20,0:4").code == 0
    assert_exact(job, file)
    assert job.cli("verify", "--all").code == 0
    found = file.stat()
    file.write_bytes(bytes(found.st_size))
    os.utime(file, ns=(found.st_atime_ns, found.st_mtime_ns))  # as when a disk rots
    reply = job.cli("verify", "--all")
    assert reply.code != 0
    assert file.name in "".join(reply.text.split())
    job.cli("verify", "--repair")
    job.run()
    assert_exact(job, file)


def test_the_cache_does_not_vouch_for_a_deleted_file(job, file):
    job.settings["for_each"] = {"name": ["a"]}
    use(job, path="{name}.tif")
    for _ in range(2):
        assert job.cli("run", "--serial").code == 0
        assert_exact(job, job.folder / "a.tif")
        assert (job.folder / "a.tif.blockpredict/.blockpredict/.completion.json").exists()
        (job.folder / "a.tif").unlink()


def test_a_step_is_told_to_read_the_blocks(job, file):
    first = {key: job.settings.pop(key) for key in ("input", "output")}
    job.settings["steps"] = {"one": first, "two": {"input": str(file), "output": "b.tif"}}
    reply = job.cli("run", "--serial")
    assert reply.code != 0
    assert "Read its blocks instead" in " ".join(reply.text.split())


def test_what_a_tiff_cannot_hold_is_refused(job, file):
    use(job, dtype="float16")
    with pytest.raises(ConfigError, match="TIFF"):
        job.run()
    assert not list(job.folder.glob("result*"))


def time_lapse(job):
    place = {"resolution": [30, 2, 2, 2], "offset": [60, 8, 4, -2], "units": ["s", *["um"] * 3]}
    job.set_raw(noise((2, 5, 20, 37)), axes=list("tzyx"), **place)
    job.settings["input"]["time"] = "all"


def test_a_time_lapse_of_labels_has_levels_with_all_sections(job, file, monkeypatch):
    monkeypatch.setattr(ome_tiff, "_TILE_SIDE", 16)
    time_lapse(job)
    use(job, argmax=True, levels=3)
    job.run()
    with tifffile.TiffFile(file) as tiff:
        levels = [level.asarray() for level in tiff.series[0].levels]
    assert [each.shape for each in levels] == [(2, 5, 20, 37), (2, 5, 10, 19), (2, 5, 5, 10)]
    for number, level in enumerate(levels):
        np.testing.assert_array_equal(level, job.stored(f"{file}.blockpredict/s{number}"))
    np.testing.assert_array_equal(BioImage(file).get_image_data("TZYX"), levels[0])
    last = read(file)[1]["Plane"][-1]
    assert (last["DeltaT"], last["PositionZ"], last["PositionZUnit"]) == (90, 16, "\N{MICRO SIGN}m")
    shutil.rmtree(f"{file}.blockpredict")
    assert job.cli("verify", "--all").code == 0


@pytest.mark.parametrize(("shape", "size"), [((7, 4), 1), ((7, 1), 1), ((7, 4), 1e-10)])
def test_a_plain_name_is_read_back_at_any_width_and_pixel_size(job, shape, size):
    job.set_raw(noise(shape), resolution=[size] * 2, offset=[0, 0], units=["m"] * 2)
    del job.settings["blocks"]
    use(job, path="a.tif")
    job.run()
    shutil.rmtree(job.folder / "a.tif.blockpredict")
    assert job.cli("verify", "--all").code == 0


def test_a_plain_name_gives_strips_in_imagejs_order_too(job, file, monkeypatch):
    monkeypatch.setattr(ome_tiff, "_TILE_SIDE", 16)
    time_lapse(job)
    use(job, path="a.tif")
    job.run()
    file, wanted = job.folder / "a.tif", np.stack([shades(each) for each in job.raw])
    assert_close(read(file)[0], wanted)
    assert_close(BioImage(file).data, wanted)
    with tifffile.TiffFile(file, is_ome=False) as tiff:
        assert tiff.series[0].kind == "imagej"
        assert_close(tiff.asarray(), wanted.swapaxes(1, 2))
        assert {"spacing": 2, "finterval": 30, "xorigin": 1}.items() <= tiff.imagej_metadata.items()
    shutil.rmtree(f"{file}.blockpredict")
    assert job.cli("verify", "--all").code == 0
