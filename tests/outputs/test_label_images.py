"""An output in the `labels` of an OME-Zarr image."""

import numpy as np
import pytest
import yaozarrs
import zarr

from tests.jobs import noise
from tests.outputs.shades import shades, unfinish, use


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
