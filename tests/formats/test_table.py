import numpy as np
import pytest

from blockpredict import tables
from blockpredict.volumes.stored import StoredArray
from tests.volumes.files import voxels_of


def open_text(file, inner):
    image = np.loadtxt(file, "uint8")
    return StoredArray(
        format="text", shape=image.shape, dtype=image.dtype, read=lambda box: image[box].copy()
    )


def test_a_new_format_is_one_function_and_one_row(tmp_path, monkeypatch):
    row = tables.Format("text", f"{__name__}:open_text", (".txt",))
    monkeypatch.setitem(tables.FORMATS, "text", row)
    (tmp_path / "image.txt").write_text("1 2\n3 4")
    assert voxels_of(tmp_path / "image.txt").tolist() == [[[[1, 2], [3, 4]]]]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("out.zarr/labels", "zarr"),
        ("out.OME.TIF", "tiff"),
        ("out.svs", "zarr"),
        ("precomputed://out.tif", "precomputed"),
    ],
)
def test_an_output_has_the_format_that_its_path_names(path, name):
    assert tables.output_format(path) == name
