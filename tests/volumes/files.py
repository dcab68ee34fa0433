"""Small files of each format, written by that format's own library. Each writer gives the path."""

import json

import h5py
import numpy as np
import pytest
import tensorstore as ts
import tifffile
import zarr
from PIL import Image

from blockpredict.config import InputConfig
from blockpredict.errors import VolumeError
from blockpredict.volumes.opening import open_volume, wrap_array


def noise(shape, dtype="uint16"):
    """Never 0, so that a voxel which was not read shows."""
    high = 255 if np.dtype(dtype).itemsize == 1 else 2000
    return np.random.default_rng(0).integers(1, high, shape).astype(dtype)


def opened(path, **config):
    return open_volume(InputConfig(path=path, **config), "input")


def wrapped(array, **config):
    return wrap_array(array, InputConfig(path="array", **config), "input")


def voxels_of(path, **config):
    with opened(path, **config) as volume:
        return volume.read(volume.roi)


def info_of(path, **config):
    with opened(path, **config) as volume:
        return volume.info


def placement_of(path, **config):
    info = info_of(path, **config)
    return info.voxel_size, info.offset, info.units


def refusal_of(path, **config):
    with pytest.raises(VolumeError) as caught:
        opened(path, **config)
    return str(caught.value)


def _chunks(data):
    return (2,) * (data.ndim - 2) + (16, 16)


def _folder_store(path):
    return {"driver": "file", "path": f"{path}/"}


def write_zarr(folder, data, attributes=None, name="raw", zarr_format=2, **options):
    group = zarr.open_group(folder / "data.zarr", zarr_format=zarr_format)
    options.setdefault("chunks", _chunks(data))
    array = group.create_array(
        name, shape=data.shape, dtype=data.dtype, attributes=attributes, **options
    )
    array[...] = data
    return folder / "data.zarr" / name


def write_ome(folder, levels, axes, version="0.4", **multiscale):
    """`levels` maps each path to its data and transformations; `axes` is like "czyx"."""
    zarr_format = 2 if version == "0.4" else 3
    kinds = {"t": {"type": "time", "unit": "second"}, "c": {"type": "channel"}}
    space = {"type": "space", "unit": "micrometer"}
    multiscale["axes"] = [{"name": name, **kinds.get(name, space)} for name in axes]
    multiscale["datasets"] = [
        {"path": path, "coordinateTransformations": transforms}
        for path, (_, transforms) in levels.items()
    ]
    attributes = {"multiscales": [{"version": version, **multiscale}]}
    names = {}
    if version == "0.5":
        attributes = {"ome": {"version": version, "multiscales": [multiscale]}}
        names = {"dimension_names": list(axes)}
    zarr.open_group(folder / "data.zarr", zarr_format=zarr_format).attrs.update(attributes)
    for path, (data, _) in levels.items():
        write_zarr(folder, data, name=path, zarr_format=zarr_format, **names)
    return folder / "data.zarr"


def scale(*values):
    return {"type": "scale", "scale": values}


def translation(*values):
    return {"type": "translation", "translation": values}


def write_n5(folder, data, attributes=None, name="raw", group=None):
    path = folder / "data.n5" / name
    metadata = {"blockSize": _chunks(data)[::-1], "compression": {"type": "gzip"}}
    spec = {"driver": "n5", "kvstore": _folder_store(path), "metadata": metadata}
    ts.open(spec, create=True, dtype=data.dtype, shape=data.T.shape).result()[...] = data.T
    edit_json(path / "attributes.json", **(attributes or {}))
    if group:
        (path.parent / "attributes.json").write_text(json.dumps(group))
    return path


def write_precomputed(folder, data, resolution=(4, 4, 40), **scale_metadata):
    path, voxels = folder / "precomputed", data.reshape(-1, *data.shape[-3:]).T
    spec = {
        "driver": "neuroglancer_precomputed",
        "kvstore": _folder_store(path),
        "multiscale_metadata": {"type": "image", "num_channels": voxels.shape[3]},
        "scale_metadata": {
            "size": voxels.shape[:3],
            "resolution": resolution,
            "encoding": "raw",
            "chunk_size": [16, 16, 2],
            **scale_metadata,
        },
    }
    ts.open(spec, create=True, dtype=data.dtype).result().translate_to[0].write(voxels).result()
    return path


def write_hdf5(folder, data, attributes=None, name="data.h5", **options):
    with h5py.File(folder / name, "a") as file:
        file.create_dataset("volumes/raw", data=data, **options).attrs.update(attributes or {})
    return folder / name / "volumes/raw"


def write_tiff(folder, data, name="data.tif", **options):
    tifffile.imwrite(folder / name, data, **{"photometric": "minisblack", **options})
    return folder / name


def write_sections(folder, data, pattern="s{}.tif", numbers=None, **options):
    """By default the numbers pass from 9 to 10, where the order of the alphabet fails."""
    path = folder / "sections"
    path.mkdir(exist_ok=True)
    for number, section in zip(numbers or range(8, 8 + len(data)), data, strict=True):
        file = path / pattern.format(number)
        if file.suffix.lower() == ".png":
            Image.fromarray(section).save(file)
        else:
            tifffile.imwrite(file, section, **options)
    return path


def edit_json(file, **changes):
    """A value of None removes the key."""
    content = json.loads(file.read_text()) | changes
    removed = [key for key, value in changes.items() if value is None]
    file.write_text(json.dumps({k: v for k, v in content.items() if k not in removed}))
