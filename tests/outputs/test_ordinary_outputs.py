"""Outputs that need no setting beyond their path, and that other tools then work on."""

import json

import numpy as np
import pytest
import tifffile
import zarr

import blockpredict
from blockpredict.errors import ConfigError
from blockpredict.storage.zarr import ome_of
from tests.jobs import write_volume
from tests.tasks.segment.segmenting import blobs, expected

VALUES = blobs((4, 16, 16))
SEGMENT = {"method": "components", "threshold": 0.5}
LABELS = expected(VALUES, **SEGMENT)


def segmented(source, output, **options):
    config = {
        "segment": SEGMENT,
        "input": source,
        "output": output,
        "roi": options.pop("roi", None),
    }
    return blockpredict.run(config, serial=True, **options)[0]


@pytest.fixture
def plain(tmp_path):
    return write_volume(tmp_path / "plain.zarr", VALUES)


@pytest.fixture
def image(tmp_path):
    """An OME-Zarr image with no translation."""
    group = zarr.create_group(tmp_path / "image.zarr", zarr_format=2)
    group.create_array("0", data=VALUES)
    scale = {"type": "scale", "scale": [2.0, 0.1, 0.1]}
    group.attrs["multiscales"] = [
        {
            "version": "0.4",
            "axes": [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"],
            "datasets": [{"path": "0", "coordinateTransformations": [scale]}],
        }
    ]
    return tmp_path / "image.zarr"


def test_labels_go_to_a_tiff_with_no_dtype(tmp_path, plain):
    segmented(plain, tmp_path / "cells.tif")
    np.testing.assert_array_equal(
        tifffile.imread(tmp_path / "cells.tif"), LABELS.astype(np.uint32), strict=True
    )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_label_image_of_its_own_is_marked(tmp_path, plain, zarr_format):
    path = tmp_path / "labels/cells.ome.zarr"
    segmented(plain, {"path": path, "layout": "ome", "zarr_format": zarr_format})
    assert "source" not in ome_of(dict(zarr.open_group(path, mode="r").attrs))["image-label"]
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("first", [0, 4])
def test_precomputed_from_a_plain_ome_zarr_reads_back_in_place(tmp_path, image, first):
    roi = {"offset": [0, first, 0], "shape": [4, 12, 16], "units": "voxels"}
    segmented(image, {"path": f"precomputed://{tmp_path}/cells", "levels": 3}, roi=roi)
    scales = json.loads((tmp_path / "cells/info").read_text())["scales"]
    assert [s["voxel_offset"] for s in scales] == [[0, first >> n, 0] for n in range(3)]
    for level in ("s0", "s2"):
        labels = {"path": tmp_path / "cells" / level, "normalize": "none"}
        again = segmented(labels, tmp_path / f"{level}.zarr")
        assert (again.offset, again.units) == ((-1, (10 * first - 5) / 100, -0.05), "um")


def test_any_other_fraction_of_a_voxel_is_refused(tmp_path, plain):
    with pytest.raises(ConfigError, match="whole voxels"):
        segmented({"path": plain, "offset": [0, 0, 0.3]}, f"precomputed://{tmp_path}/cells")


def test_a_voxel_size_needs_its_unit_for_precomputed(tmp_path, plain):
    source = {"path": plain, "voxel_size": [2, 0.5, 0.5]}
    with pytest.raises(ConfigError, match=r"input\.units"):
        segmented(source, f"precomputed://{tmp_path}/cells")
    segmented(source | {"units": "um"}, f"precomputed://{tmp_path}/cells")
    info = json.loads((tmp_path / "cells/info").read_text())
    assert info["scales"][0]["resolution"] == [500, 500, 2000]


def test_only_a_whole_resolution_of_daisy_is_in_nanometres(tmp_path):
    fine = write_volume(tmp_path / "fine.zarr", VALUES, resolution=[2, 0.5, 0.5])
    with pytest.raises(ConfigError, match=r"input\.units"):
        segmented(fine, f"precomputed://{tmp_path}/cells")
    whole = write_volume(tmp_path / "whole.zarr", VALUES, resolution=[40, 4, 4])
    segmented(whole, f"precomputed://{tmp_path}/cells")
    info = json.loads((tmp_path / "cells/info").read_text())
    assert info["scales"][0]["resolution"] == [4, 4, 40]


def test_a_unit_that_a_tiff_cannot_hold_is_refused(tmp_path):
    source = write_volume(tmp_path / "in.zarr", VALUES, resolution=[2] * 3, units=["furlong"] * 3)
    with pytest.raises(ConfigError, match=r"input\.units"):
        segmented(source, tmp_path / "cells.tif")


def test_the_keys_of_a_mesher_stay_as_long_as_the_run(tmp_path, plain):
    output, file = f"precomputed://{tmp_path}/cells", tmp_path / "cells/info"
    segmented(plain, output)
    own = json.loads(file.read_text())
    added = own | {"mesh": "mesh", "skeletons": "skeletons"}
    more_scales = added | {"scales": [*own["scales"], own["scales"][0] | {"key": "2_2_2"}]}
    file.write_text(json.dumps(more_scales))
    segmented(plain, output)
    assert json.loads(file.read_text()) == more_scales
    segmented(plain, output, redo="0:1,:,:")
    assert json.loads(file.read_text()) == added
    segmented(plain, output, overwrite=True)
    assert json.loads(file.read_text()) == own
