"""An output in the `labels` of an OME-Zarr image."""

import numpy as np
import pytest
import yaozarrs
import zarr

from tests.jobs import noise
from tests.outputs.shades import assert_close, shades, unfinish, use


def make_image(job, name, zarr_format):
    """Make the input an OME-Zarr image, as an output of our own."""
    job.set_raw(noise((4, 10, 12)))
    del job.settings["blocks"]
    use(job, path=name, layout="ome", levels=2, zarr_format=zarr_format, channels=[0])
    job.run()
    job.settings["input"]["path"] = name
    return job.folder / name


def ome(path):
    attributes = dict(zarr.open_group(path, mode="r").attrs)
    return attributes.get("ome", attributes)


@pytest.mark.parametrize(("name", "zarr_format"), [("image.ome.zarr", 2), ("image", 3)])
def test_labels_are_listed_while_they_are_complete(job, name, zarr_format):
    image = make_image(job, name, zarr_format)
    for label in ("nuclei", "cells"):
        path = image / "labels" / label
        job.settings["output"] = {"path": str(path), "argmax": True, "layout": "ome", "levels": 2}
        result = job.run()
    np.testing.assert_array_equal(result[0].array[:], shades(job.raw).argmax(0))
    assert ome(image / "labels")["labels"] == ["nuclei", "cells"]
    assert ome(path)["image-label"]["source"] == {"image": "../../"}
    for group in (image, path):
        yaozarrs.validate_zarr_store(str(group))
    unfinish(job, [0])
    assert ome(image / "labels")["labels"] == ["nuclei"]
    job.run()
    assert ome(image / "labels")["labels"] == ["nuclei", "cells"]

    job.settings["output"]["levels"] = 1
    assert "Set `levels: 2`" in " ".join(job.cli("plan", "--overwrite").text.split())
    job.settings["output"]["argmax"] = False
    job.run(overwrite=True)
    assert ome(image / "labels")["labels"] == ["nuclei"]
    assert "image-label" not in ome(path)


def test_labels_of_a_roi_overlay_their_image_and_a_later_step_reads_them(job):
    image = make_image(job, "image.ome.zarr", 2)
    path = image / "labels/cells"
    roi = {"offset": [1, 2, 4], "shape": [2, 6, 8], "units": "voxels"}
    output = {"path": str(path), "argmax": True, "layout": "ome", "levels": 2}
    del job.settings["output"]
    job.settings["steps"] = {
        "one": {"input": job.settings.pop("input"), "output": output, "roi": roi},
        "two": {"input": str(path), "output": "copy.zarr/a"},
    }
    assert job.cli("run", "--serial").code == 0
    labels = shades(job.raw).argmax(0)[1:3, 2:8, 4:12]
    assert_close(job.stored(job.folder / "copy.zarr/a"), shades(labels))

    def centre(group):
        return ome(group)["multiscales"][0]["datasets"][0]["coordinateTransformations"][1]

    assert centre(image)["translation"][1:] == [100, 10, 14]
    assert centre(path)["translation"] == [140, 18, 30]
    assert job.cli("verify", "--all").code == 0
    assert job.cli("run", "--serial", "--only", "step=one", "--redo", "1:2,2:4,4:6").code == 0
    assert ome(image / "labels")["labels"] == ["cells"]
