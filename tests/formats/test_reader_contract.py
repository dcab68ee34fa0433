"""What every reader must do. A new format adds a row to `FORMATS`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import numpy as np
import pytest
import tifffile
from funlib.geometry import Roi
from numcodecs import Delta

from blockpredict.volumes.opening import storage_root
from tests.formats.vendor_files import write_czi, write_lif, write_nd2
from tests.volumes.files import (
    noise,
    opened,
    scale,
    write_hdf5,
    write_n5,
    write_ome,
    write_precomputed,
    write_sections,
    write_tiff,
    write_zarr,
)
from tests.volumes.single_files import (
    write_bigdataviewer,
    write_imaris,
    write_mrc,
    write_nifti,
    write_npy,
)

DATA = noise((5, 37, 41))
ZYX = {"axes": "ZYX"}
SHARDING = {
    "@type": "neuroglancer_uint64_sharded_v1",
    "preshift_bits": 0,
    "hash": "identity",
    "minishard_bits": 1,
    "shard_bits": 1,
}
FORMATS = {
    "zarr 2": write_zarr,
    "zarr 2, Fortran order": partial(write_zarr, order="F"),
    "zarr 2, big-endian": lambda folder, data: write_zarr(folder, data.astype(">u2")),
    "zarr 2, uncompressed": partial(write_zarr, compressors=None),
    "zarr 2, with a filter": partial(write_zarr, filters=[Delta("<u2")]),
    "zarr 3": partial(write_zarr, zarr_format=3),
    "zarr 3, sharded": partial(write_zarr, zarr_format=3, shards=(4, 32, 32)),
    "zarr 3, transposed and big-endian": partial(
        write_zarr,
        zarr_format=3,
        filters=[{"name": "transpose", "configuration": {"order": [2, 1, 0]}}],
        serializer={"name": "bytes", "configuration": {"endian": "big"}},
    ),
    "OME-Zarr": lambda folder, data: write_ome(folder, {"s0": (data, [scale(1, 1, 1)])}, "zyx"),
    "N5": write_n5,
    "precomputed": partial(write_precomputed, voxel_offset=[3, 5, 7]),
    "precomputed, sharded": partial(write_precomputed, sharding=SHARDING),
    "HDF5": partial(write_hdf5, chunks=(2, 16, 16), compression="gzip"),
    "HDF5, contiguous": partial(write_hdf5, name="DATA.HDF", dtype=">u2"),
    "HDF5, BigDataViewer": write_bigdataviewer,
    "HDF5, Imaris": write_imaris,
    "npy": write_npy,
    "npy, Fortran order and big-endian": lambda folder, data: write_npy(
        folder, data.astype(">u2", order="F")
    ),
    "MRC": write_mrc,
    "MRC, big-endian": lambda folder, data: write_mrc(folder, data.astype(">u2")),
    "NIfTI": write_nifti,
    "NIfTI, gzipped": partial(write_nifti, name="data.nii.gz"),
    "CZI": write_czi,
    "CZI, compressed tiles": partial(write_czi, tile=16, compression="zstd1:ExplicitLevel=1"),
    "ND2": write_nd2,
    "ND2, compressed": partial(write_nd2, compressed=True),
    "LIF": write_lif,
    "TIFF": write_tiff,
    "TIFF, no description": partial(write_tiff, metadata=None, name="DATA.TIFF"),
    "TIFF, big-endian": partial(write_tiff, byteorder=">", bigtiff=True),
    "TIFF, strips": partial(write_tiff, compression="zlib", predictor=True, rowsperstrip=8),
    "TIFF, tiles": partial(write_tiff, compression="zlib", tile=(16, 16), byteorder=">"),
    "TIFF, uncompressed tiles": partial(write_tiff, tile=(16, 48)),
    "TIFF, 3D tiles": partial(write_tiff, volumetric=True, tile=(2, 16, 16), compression="zlib"),
    "ImageJ": partial(write_tiff, imagej=True, metadata=ZYX),
    "ImageJ, one directory": partial(write_tiff, imagej=True, metadata=ZYX, truncate=True),
    "OME-TIFF": partial(write_tiff, name="data.ome.tif", metadata=ZYX, compression="zlib"),
    "TIFF sections": write_sections,
    "TIFF sections, compressed": partial(write_sections, compression="zlib", rowsperstrip=8),
    "PNG sections": partial(write_sections, pattern="Section {}.PNG"),
}


@pytest.fixture(params=FORMATS)
def path(request, tmp_path):
    folder = tmp_path / "Probe ü #1"
    folder.mkdir()
    return FORMATS[request.param](folder, DATA)


def test_any_box_from_any_thread(path):
    corners = np.sort(np.random.default_rng(0).integers(0, DATA.shape, (40, 2, 3)), axis=1)
    boxes = [Roi((0, 0, 0), DATA.shape), *(Roi(low, high - low + 1) for low, high in corners)]
    with opened(path) as volume, ThreadPoolExecutor(4) as pool:
        info = volume.info
        assert (info.shape, info.channels, info.dtype) == (DATA.shape, 1, "uint16")
        for box, voxels in zip(boxes, pool.map(volume.read, boxes), strict=True):
            assert voxels.dtype == np.dtype("uint16") and voxels.flags.c_contiguous
            assert np.array_equal(voxels, DATA[np.newaxis, *box.to_slices()])
        volume.read(volume.roi)[...] = 0
        assert np.array_equal(volume.read(volume.roi)[0], DATA), "the caller owns what it gets"
    root = storage_root(str(path))
    assert root.exists() and root in (path, *path.parents)


def _last_voxels(path):
    """The file that holds them, and where they start in it."""
    root = storage_root(str(path))
    if root.is_dir():
        metadata = (".zarray", ".zattrs", ".zgroup", "zarr.json", "attributes.json", "info")
        root = max(f for f in root.rglob("*") if f.is_file() and f.name not in metadata)
    if root.suffix == ".h5":
        with h5py.File(root) as file:
            dataset = file["volumes/raw"].id
            return root, dataset.get_chunk_info(dataset.get_num_chunks() - 1).byte_offset
    if root.suffix.lower().startswith(".tif"):
        with tifffile.TiffFile(root) as tiff:
            return root, tiff.pages[-1].dataoffsets[-1]
    return root, root.stat().st_size // 2


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if not kind.startswith("HDF5")])
@pytest.mark.parametrize("emptied", [False, True])
def test_a_file_that_is_cut_short_raises(tmp_path, kind, emptied):
    path = FORMATS[kind](tmp_path, DATA)
    file, start = _last_voxels(path)
    with opened(path) as volume:
        file.write_bytes(b"" if emptied else file.read_bytes()[: start + 1])
        with pytest.raises((OSError, ValueError, RuntimeError, EOFError)):
            volume.read(volume.roi)
        assert None in volume.sample_digest()


@pytest.mark.parametrize(
    "kind", ["N5", "HDF5", "TIFF, strips", "TIFF, tiles", "OME-TIFF", "PNG sections"]
)
def test_overwritten_voxels_raise_where_the_format_has_checksums(tmp_path, kind):
    path = FORMATS[kind](tmp_path, DATA)
    file, start = _last_voxels(path)
    with file.open("r+b") as stream:
        stream.seek(start + 4)
        stream.write(b"\x55" * 8)
    with opened(path) as volume, pytest.raises((OSError, ValueError)):
        volume.read(volume.roi)


def test_zarr_needs_no_other_library(tmp_path):
    script = (
        "import sys\n"
        "from blockpredict.config import InputConfig\n"
        "from blockpredict.volumes import mask, normalization, opening\n"
        "volume = opening.open_volume(InputConfig(path=sys.argv[1]), 'input')\n"
        "volume.read(volume.roi)\n"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, write_zarr(tmp_path, DATA)]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "tensorstore" in modules
    assert not modules & {"zarr", "h5py", "tifffile", "PIL", "dask", "funlib.persistence", "torch"}
