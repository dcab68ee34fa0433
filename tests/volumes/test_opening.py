"""Axes, channels, time, live arrays, and what is said of a path that is no array."""

import h5py
import numpy as np
import pytest
import tensorstore as ts
import zarr
from funlib.geometry import Roi

from blockpredict.errors import VolumeError
from tests.volumes.files import (
    edit_json,
    info_of,
    noise,
    opened,
    refusal_of,
    scale,
    voxels_of,
    wrapped,
    write_hdf5,
    write_n5,
    write_ome,
    write_precomputed,
    write_zarr,
)

DATA = noise((2, 5, 6, 7))
CZYX = {"axes": list("czyx")}


@pytest.mark.parametrize(
    ("stored", "attributes"),
    [
        ("czyx", {"resolution": [40, 5, 4]}),
        ("czyx", {"resolution": [40, 5, 4], "axes": list("zyx")}),
        ("czyx", {"voxel_size": [40, 5, 4], "axis_names": ["affs^", "z", "y", "x"]}),
        ("czyx", {"voxel_size": [40, 5, 4], "types": ["affs", "space", "space", "space"]}),
        ("czyx", {"voxel_size": [1, 40, 5, 4], "_ARRAY_DIMENSIONS": ["channel", "Z", "Y", "X"]}),
        ("xyzc", {"resolution": [4, 5, 40], "axes": "xyzc"}),
        ("xyzc", {"element_size_um": [40, 5, 4], "DIMENSION_LABELS": list("xyzc")}),
        (
            "zyxc",
            {
                "resolution": [40, 5, 4],
                "axistags": '{"axes": [{"key": "z"}, {"key": "y"}, {"key": "x"}, {"key": "c"}]}',
            },
        ),
    ],
)
def test_axes(tmp_path, stored, attributes):
    path = write_zarr(tmp_path, np.einsum(f"czyx->{stored}", DATA), attributes)
    assert info_of(path).voxel_size == (40, 5, 4)
    assert np.array_equal(voxels_of(path), DATA)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"axes": list("czzx")},
        {"axes": ["a", "b", "y", "x"]},
        {"axes": list("czyx"), "axis_names": list("zcyx")},
    ],
)
def test_unclear_axes_name_the_override(tmp_path, attributes):
    path = write_zarr(tmp_path, DATA, attributes)
    assert "Set input.axes" in refusal_of(path)
    assert np.array_equal(voxels_of(path, axes=list("zcyx")), DATA.swapaxes(0, 1))


def test_a_short_last_axis_may_be_colours(tmp_path):
    assert "may be colours. Set input.axes" in refusal_of(
        write_zarr(tmp_path, noise((20, 30, 3)), name="a")
    )
    path = write_zarr(tmp_path, noise((5, 20, 30, 3)), {"resolution": [1, 1, 1]})
    assert "such as [z, y, x, c]" in refusal_of(path)


def test_channels_of_n5_and_precomputed(tmp_path):
    assert np.array_equal(voxels_of(write_precomputed(tmp_path, DATA)), DATA)
    assert np.array_equal(voxels_of(write_n5(tmp_path, DATA, {"axes": list("xyzc")})), DATA)


def test_channels_and_time():
    data, axes = noise((3, 4, 2, 5, 6)), list("tczyx")
    volume = wrapped(data, axes=axes, time=2, channels=[3, 0, 1, 1])
    assert np.array_equal(volume.read(volume.roi), data[2, [3, 0, 1, 1]])
    with pytest.raises(VolumeError, match=r"has 3 time points. Set input.time"):
        wrapped(data, axes=axes)


@pytest.mark.parametrize(
    ("array", "config", "message"),
    [
        (DATA, CZYX | {"channels": [2]}, "has 2 channels, but input.channels is"),
        (DATA, CZYX | {"time": 1}, "has 1 time point, but input.time is 1"),
        (DATA, {"axes": list("zyx")}, "does not fit"),
        (np.zeros(5), {}, "Give an image or a volume"),
        (np.zeros((0, 5, 5)), {}, "Give an image or a volume"),
        (np.zeros((5, 5), complex), {}, "integers or floats"),
        ([[1, 2]], {}, "gives a list"),
    ],
)
def test_refusals(array, config, message):
    with pytest.raises(VolumeError, match=message):
        wrapped(array, **config)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_zarr(folder, DATA, name="volumes/raw"),
        lambda folder: write_zarr(folder, DATA, name="volumes/raw", zarr_format=3),
        lambda folder: write_n5(folder, DATA, name="volumes/raw"),
        lambda folder: write_hdf5(folder, DATA),
    ],
)
def test_a_group_or_a_typo_gets_a_list(tmp_path, write):
    container = write(tmp_path).parent.parent
    if container.is_dir():
        (container / "preview.png").touch()
    assert refusal_of(container).endswith("Add one of these to the path: volumes/raw")
    assert refusal_of(container / "volumes/rwa").endswith("holds: volumes/raw.")


def test_paths_that_are_no_volume(tmp_path):
    assert "holds no array" in refusal_of(tmp_path)
    assert refusal_of(tmp_path / "a") == f"input: {tmp_path}/a does not exist. Correct the path."
    for name, message in {"a.oib": "no known format", "a.h5": "can't be opened"}.items():
        (tmp_path / name).write_text("text")
        assert message in refusal_of(tmp_path / name)
    path = write_zarr(tmp_path, DATA[0])
    (path / ".zattrs").write_text('{"resolution": [')
    assert "damaged file" in refusal_of(path)


def test_what_would_read_as_zeros_is_refused(tmp_path):
    chunk = next(write_precomputed(tmp_path, DATA).glob("*/0-*"))
    chunk.rename(chunk.with_suffix(".lz4"))
    assert "end in .lz4" in refusal_of(tmp_path / "precomputed")

    layout = h5py.VirtualLayout((5, 6, 7), "uint8")
    layout[...] = h5py.VirtualSource("gone.h5", "raw", (5, 6, 7))
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    assert "gone.h5 is missing" in refusal_of(tmp_path / "virtual.h5/raw")


def test_slips_in_zarr_metadata(tmp_path):
    path = write_zarr(tmp_path, DATA[0])
    edit_json(path / ".zarray", fill_value="0", filters=[], dimension_separator=None)
    assert np.array_equal(voxels_of(path), DATA[:1])


@pytest.mark.parametrize("ome", [False, True])
def test_the_output_of_another_run(tmp_path, ome):
    if ome:
        marked = write_ome(tmp_path, {"s0": (DATA[0], [scale(1, 1, 1)])}, "zyx")
    else:
        marked = write_zarr(tmp_path, DATA[0])
    path = marked / "s0" if ome else marked
    edit_json(marked / ".zattrs", blockpredict={"run_id": "abc", "complete": False})
    assert "not complete (run abc)" in refusal_of(path)
    edit_json(marked / ".zattrs", blockpredict={"run_id": "abc", "complete": True})
    assert info_of(path).run_id == "abc"


def test_a_factory(tmp_path):
    (tmp_path / "reader.py").write_text(
        "import numpy as np\n"
        "class Client:\n"
        "    shape, dtype, voxel_size = (2, 3, 4), 'uint8', (8, 4, 4)\n"
        "    def __getitem__(self, slices):\n"
        "        return np.arange(24, dtype='uint8').reshape(self.shape)[slices]\n"
        "class Short(Client):\n"
        "    def __getitem__(self, slices):\n"
        "        return super().__getitem__(slices)[:1]\n"
        "def broken():\n"
        "    raise OSError('no server')\n"
    )
    with opened(None, factory=f"{tmp_path}/reader.py:Client") as volume:
        assert volume.info.voxel_size == (8, 4, 4)
        assert volume.read(volume.roi).ravel().tolist() == list(range(24))
    with pytest.raises(ValueError, match="came back with shape"):
        voxels_of(None, factory=f"{tmp_path}/reader.py:Short")
    assert "no server" in refusal_of(None, factory=f"{tmp_path}/reader.py:broken")


def test_live_arrays(tmp_path):
    np.save(tmp_path / "a.npy", DATA[0])
    for array in (DATA[0].copy(), np.load(tmp_path / "a.npy", "r"), ts.array(DATA[0])):
        volume = wrapped(array)
        volume.read(volume.roi)[...] = 0
        assert np.array_equal(volume.read(volume.roi), DATA[:1])
        assert volume.info.offset == (0, 0, 0)


def test_a_live_zarr_level_finds_its_metadata(tmp_path):
    path = write_ome(tmp_path, {"s0": (DATA[0], [scale(4, 2, 2)])}, "zyx", "0.5")
    assert wrapped(zarr.open_group(path)["s0"]).info.offset == (-2, -1, -1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_arrays_of_funlib_persistence(tmp_path):
    from funlib.persistence import open_ds, prepare_ds

    path = tmp_path / "made.zarr/raw"
    place = {"offset": (80, 8, 4), "voxel_size": (40, 4, 4), "units": ["nm"] * 3}
    array = prepare_ds(path, DATA.shape, dtype=DATA.dtype, axis_names=["c^", *"zyx"], **place)
    array[:] = DATA
    for volume in (opened(path), wrapped(array)):
        info = volume.info
        assert (info.offset, info.voxel_size, info.units) == ((80, 8, 4), (40, 4, 4), "nm")
        assert np.array_equal(volume.read(volume.roi), DATA)

    array.lazy_op(Roi((120, 16, 4), (80, 16, 28)))
    cropped = wrapped(array)
    assert cropped.info.offset == (120, 16, 4) and not cropped.info.warnings
    assert np.array_equal(cropped.read(cropped.roi), DATA[:, 1:3, 2:])

    # It cuts 4.6 to 4, and does not read `resolution`.
    for key in ("voxel_size", "resolution"):
        path = write_zarr(tmp_path, DATA[0], {key: [50, 4.6, 4.6]}, key)
        array = open_ds(path)
        assert wrapped(array).info.voxel_size == (50, 4.6, 4.6)
        array.lazy_op(lambda voxels: voxels / 2)
        halved = wrapped(array)
        assert halved.info.voxel_size == (50, 4.6, 4.6)
        assert np.array_equal(halved.read(halved.roi), DATA[:1] / 2)
        array.lazy_op(np.s_[:2])
        with pytest.raises(VolumeError, match=r"does not read in full. Set input.voxel_size"):
            wrapped(array)
