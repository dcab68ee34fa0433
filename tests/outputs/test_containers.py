"""An output among the other members of its container."""

import shutil

import pytest
import zarr

from blockpredict.errors import OutputError, StopRunError
from blockpredict.jobs import safety
from blockpredict.outputs import containers
from blockpredict.outputs.existing import names_in
from blockpredict.outputs.other_formats import why_not_zarr
from blockpredict.scheduler import job_queue
from blockpredict.storage.folder import Folder
from tests.jobs import files_in, write_volume
from tests.outputs.shades import unfinish

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")


@pytest.fixture(autouse=True)
def one_block(job):
    job.settings["blocks"]["shape"] = list(job.raw.shape)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidated_metadata_follows_the_output(job, zarr_format):
    container = job.folder / "out.zarr"
    root = zarr.open_group(container, mode="w", zarr_format=zarr_format)
    for name in ("a/old", "b/old"):
        root.create_array(name, shape=(4,), dtype="u1")
    for group in ("a", ""):
        zarr.consolidate_metadata(container, path=group)

    def members(path, consolidated):
        group = zarr.open_group(path, mode="r", use_consolidated=consolidated)
        found = group.members(max_depth=None, use_consolidated_for_children=consolidated)
        return {name: (getattr(node, "shape", None), dict(node.attrs)) for name, node in found}

    for output in ({"layout": "ome", "levels": 2}, {"argmax": True}):
        job.settings["output"] = {"path": "out.zarr/a/new/result", **output}
        job.run(overwrite=True)
        assert members(container, True)["a/new/result"][1]["blockpredict"]["complete"]
        for path in (container, container / "a"):
            assert members(path, True) == members(path, False)


@pytest.mark.parametrize("content", [b"", b'{"metadata": {', b"null", b'{"metadata": 5}'])
def test_damaged_consolidated_metadata_is_named_and_the_run_resumes_without_it(job, content):
    zarr.open_group(job.output.parent, mode="w", zarr_format=2)
    file = job.output.parent / ".zmetadata"
    file.write_bytes(content)
    with pytest.raises(StopRunError, match="Delete it") as stop:
        job.run()
    assert f"{file} is damaged" in str(stop.value)
    assert file.read_bytes() == content
    file.unlink()
    job.run()
    job.assert_exact()


@pytest.mark.parametrize(("ours", "theirs"), [(2, 3), (3, 2)])
def test_a_container_that_another_job_has_just_made_keeps_its_format(
    job, monkeypatch, ours, theirs
):
    container, prepare = job.output.parent, job_queue.prepare

    def overtaken(*arguments):
        group = {"zarr_format": theirs, "node_type": "group", "attributes": {}}
        Folder(str(container)).write_zarr_metadata(group)
        prepare(*arguments)

    job.settings["output"]["zarr_format"] = ours
    with monkeypatch.context() as patch, pytest.raises(OutputError, match="one format"):
        patch.setattr(job_queue, "prepare", overtaken)
        job.run()
    del job.settings["output"]["zarr_format"]
    job.run()
    job.assert_exact()
    assert zarr.open_array(job.output).metadata.zarr_format == theirs
    assert names_in(str(container)) == {"affs", ".zgroup" if theirs == 2 else "zarr.json"}


def test_the_group_lock_of_a_killed_job_is_taken_over(job, monkeypatch):
    monkeypatch.setattr(containers, "_STALE_LOCK_SECONDS", 0.1)
    job.output.parent.mkdir()
    (job.output.parent / containers._LOCK_NAME).write_text("1\nanother-host\n")
    job.run()
    assert names_in(str(job.output.parent)) == {"affs", ".zgroup"}


def make_image(job, name):
    image = job.folder / name
    axes = [{"name": axis, "type": "space"} for axis in "zyx"]
    scale = [{"type": "scale", "scale": [1, 1, 1]}]
    datasets = [{"path": "0", "coordinateTransformations": scale}]
    multiscales = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    zarr.open_group(image, mode="w", zarr_format=2, attributes={"multiscales": multiscales})
    write_volume(image / "0", job.raw)
    job.settings["input"]["path"] = str(image)
    return image


@pytest.mark.parametrize("name", ["image.ome.zarr", "image"])
def test_an_output_may_lie_in_its_images_labels(job, name):
    image = make_image(job, name)
    before = files_in(image)
    job.output = image / "labels/cells"
    job.settings["output"]["path"] = str(job.output)
    job.run()
    job.assert_exact()
    assert list(zarr.open_group(image, mode="r")["labels"]) == ["cells"]
    assert before.items() <= files_in(image).items()


@pytest.mark.parametrize(
    "path",
    ["labels", "other/cells", "0/labels/cells", "labels/link", "labels/mask", "labels/mask/0"],
)
def test_the_rest_of_an_image_stays_protected(job, path):
    image = make_image(job, "image.ome.zarr")
    job.settings["mask"] = write_volume(image / "labels/mask", job.raw)
    (image / "labels/link").symlink_to(image / "0")
    job.settings["output"]["path"] = str(image / path)
    with pytest.raises(OutputError, match="overlaps"):
        job.run(overwrite=True)


@pytest.mark.parametrize("name", ["result.btf", "result.ome.TF8"])
def test_a_new_output_named_like_another_kind_of_tiff_is_refused(job, name):
    job.settings["output"]["path"] = name
    with pytest.raises(OutputError, match="must be a local file"):
        job.run(overwrite=True)
    assert not (job.folder / name).exists()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.h5", "HDF5"), ("a.hdf/volumes/affs", "HDF5"), ("a.NRRD", "NRRD")],
)
def test_a_new_output_named_like_another_format_is_refused(job, name, kind):
    job.settings["output"]["path"] = name
    with pytest.raises(OutputError, match=f"not {kind} files"):
        job.run(overwrite=True)
    assert not (job.folder / name.partition("/")[0]).exists()


@pytest.mark.parametrize("path", ["/a.h5/out.zarr/affs", "/a.tif/affs", "/a.h5.zarr", "/a/b.raw"])
def test_a_zarr_name_is_not_taken_for_another_format(path):
    assert why_not_zarr(path) is None


def test_a_stored_run_named_like_a_tiff_resumes(job, monkeypatch):
    job.output = job.folder / "result.tif"
    job.settings["output"]["path"] = str(job.output)
    job.settings["blocks"]["shape"] = [6, 30, 40]
    job.output.mkdir()
    with pytest.raises(OutputError, match="not a folder"):
        job.run(overwrite=True)
    with monkeypatch.context() as patch:
        patch.setattr(safety, "_was_started", lambda *_: True)
        job.run()
    unfinish(job, [1])
    shutil.rmtree(job.output / "0/1")
    job.run()
    job.assert_exact()
