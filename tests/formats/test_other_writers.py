"""Files as z5py, Java, bioformats2raw, BigDataViewer and Micro-Manager write them; OME-Zarr 0.6."""

import json
import struct

import h5py
import numcodecs
import numpy as np
import pytest
import tensorstore as ts
import zarr

from blockpredict.geometry.units import convert
from tests.volumes import files
from tests.volumes.files import (
    info_of,
    noise,
    opened,
    placement_of,
    refusal_of,
    scale,
    translation,
    voxels_of,
    write_zarr,
)

DATA = noise((4, 6, 8), "uint8")
BY_HAND = {"voxel_size": [2, 1, 1], "offset": [0, 0, 0]}


@pytest.mark.parametrize(
    ("compression", "more"),
    [
        ({"type": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 2}, {"nthreads": 1}),
        ({"type": "zstd", "level": 1}, {"id": "zstd", "checksum": False, "nbWorkers": 0}),
        ({"type": "gzip", "useZlib": True}, {"id": "zlib"}),
        ({"type": "bzip2", "blockSize": 1}, {"id": "bz2"}),
        ({"type": "xz", "preset": 1}, {"check": -1}),
    ],
)
def test_n5_with_a_writers_own_settings(tmp_path, compression, more):
    spec = {
        "driver": "n5",
        "kvstore": f"file://{tmp_path}/",
        "metadata": {"compression": compression},
    }
    ts.open(spec, create=True, dtype="uint8", shape=DATA.T.shape).result()[...] = DATA.T
    files.edit_json(tmp_path / "attributes.json", compression=compression | more)
    assert np.array_equal(voxels_of(tmp_path)[0], DATA)
    files.edit_json(tmp_path / "attributes.json", compression={"type": "lz4"})
    assert "compressed with `lz4`" in refusal_of(tmp_path)


@pytest.mark.parametrize("codec", [numcodecs.Zstd(1), numcodecs.Blosc("zlib"), numcodecs.BZ2(3)])
def test_remote_zarr_2_with_a_writers_own_settings(tmp_path, http, codec):
    path = write_zarr(tmp_path, DATA, compressors=codec)
    files.edit_json(path / ".zarray", compressor=codec.get_config() | {"nthreads": 1})
    assert np.array_equal(voxels_of(f"{http.url}/data.zarr/raw")[0], DATA)


@pytest.mark.parametrize("shards", [None, (2, 32, 32)])
def test_remote_zarr_3_with_a_writers_own_settings(tmp_path, http, shards):
    data = np.concatenate([DATA, np.full_like(DATA, 7)])
    options = {"compressors": zarr.codecs.BloscCodec(), "shards": shards, "fill_value": 7}
    file = write_zarr(tmp_path, data, zarr_format=3, **options) / "zarr.json"
    file.write_text(file.read_text().replace('"cname"', '"nthreads": 1, "cname"'))
    assert np.array_equal(voxels_of(f"{http.url}/data.zarr/raw")[0], data)


def write_ome_06(folder, *transforms, version="0.6", **multiscale):
    def system(name, unit):
        return {"name": name, "axes": [{"name": a, "type": "space", "unit": unit} for a in "zyx"]}

    multiscale["coordinateSystems"] = [system("atlas", "meter"), system("own", "micrometer")]
    multiscale["datasets"] = []
    for level, transform in enumerate(transforms):
        ends = {"input": {"path": f"s{level}"}, "output": {"name": "own"}}
        entry = {"path": f"s{level}", "coordinateTransformations": [transform | ends]}
        multiscale["datasets"].append(entry)
        write_zarr(folder, DATA[:, :: 2**level, :: 2**level], name=f"s{level}", zarr_format=3)
    ome = {"version": version, "multiscales": [multiscale]}
    zarr.open_group(folder / "data.zarr").attrs["ome"] = ome
    return folder / "data.zarr"


def test_ome_06_is_placed_in_its_intrinsic_system(tmp_path):
    steps = {"type": "sequence", "transformations": [scale(2, 2, 2), translation(0, 0.5, 0.5)]}
    onward = scale(9, 9, 9) | {"input": {"name": "own"}, "output": {"name": "atlas"}}
    path = write_ome_06(tmp_path, scale(2, 1, 1), steps, coordinateTransformations=[onward])
    assert placement_of(path) == ((2, 1, 1), (-1, -0.5, -0.5), "um")
    assert placement_of(path / "s1") == ((2, 2, 2), (-1, -0.5, -0.5), "um")
    assert "coordinate system `own`" in info_of(path).warnings[0]


def test_a_level_that_is_not_understood_is_not_taken_for_the_finest(tmp_path):
    path = write_ome_06(tmp_path, scale(2, 1, 1), {"type": "affine", "affine": []})
    assert info_of(path).shape == DATA.shape
    assert "`affine` is not supported" in refusal_of(path / "s1")


def test_a_later_ome_version_must_be_placed_by_hand(tmp_path):
    path = write_ome_06(tmp_path, scale(2, 1, 1), version="0.10")
    assert "version 0.10 is newer" in refusal_of(path)
    assert np.array_equal(voxels_of(path, **BY_HAND)[0], DATA)


def test_n5_viewers_affine_transform_is_not_passed_over(tmp_path):
    sheared = {"affineTransform": [[1, -0.3, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]}
    path = files.write_n5(tmp_path, DATA, name="s0", group=sheared)
    assert "affineTransform" in refusal_of(path)
    assert info_of(path, **BY_HAND).voxel_size == (2, 1, 1)


def test_the_root_of_bioformats2raw(tmp_path):
    root = zarr.create_group(tmp_path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    assert "its image is missing" in refusal_of(tmp_path)
    files.write_ome(tmp_path, {"0": (DATA, [scale(2, 1, 1)])}, "zyx").rename(tmp_path / "0")
    assert placement_of(tmp_path) == ((2, 1, 1), (-1, -0.5, -0.5), "um")
    files.write_ome(tmp_path, {"0": (DATA, [scale(2, 1, 1)])}, "zyx").rename(tmp_path / "1")
    assert "Add one of these to the path: 0, 1" in refusal_of(tmp_path)
    root.attrs["plate"] = {"wells": [{"path": "A/1"}]}
    assert "is a plate, not an image. Add one of these to the path: A/1/0" in refusal_of(tmp_path)


def test_bigdataviewer(tmp_path):
    bright = DATA.astype("uint16") * 257
    with h5py.File(tmp_path / "bdv.h5", "w") as file:
        for setup in ("s00", "s01"):
            file[f"t00000/{setup}/1/cells"] = bright.view("int16")
            file[f"{setup}/resolutions"] = [[1.0, 1, 1], [4, 2, 1]]
        file["s01"].attrs["dataType"] = "int16"
    legacy, typed = (tmp_path / f"bdv.h5/t00000/{setup}/1/cells" for setup in ("s00", "s01"))
    assert np.array_equal(voxels_of(legacy)[0], bright)
    assert np.array_equal(voxels_of(typed)[0], bright.view("int16"))
    assert placement_of(legacy) == ((1, 2, 4), (0, 0, 0), None)
    setups = "".join(
        f"<ViewSetup><id>{number}</id><voxelSize><unit>µm</unit><size>{size}</size></voxelSize>"
        "</ViewSetup>"
        for number, size in enumerate(["9 9 9", "0.1 0.3 2"])
    )
    xml = f"<SpimData><SequenceDescription><ViewSetups>{setups}</ViewSetups></SequenceDescription>"
    (tmp_path / "bdv.xml").write_bytes(f"{xml}</SpimData>".encode())
    assert placement_of(typed) == ((2, 0.6, 0.4), (0, 0, 0), "um")


def write_micro_manager(path, planes, **counts):
    """`planes` maps (slice, time point, position) to pixels."""
    summary = {"MicroManagerVersion": "2.0", "Frames": 1, "Channels": 1, "Slices": 4, **counts}
    text = json.dumps(summary).ljust(128).encode()
    data, index = bytearray(40) + text, []
    for number, (place, plane) in enumerate(planes.items(), 1):
        index += [0, *place, len(data)]
        start, (height, width) = len(data) + 162, plane.shape
        end = start + plane.size
        values = {256: width, 257: height, 258: 8, 259: 1, 262: 1, 273: start, 274: 1, 277: 1}
        values |= {278: height, 279: plane.size, 284: 1, 296: 1}
        data += struct.pack("<H", 13)
        for code, value in values.items():
            data += struct.pack("<HHII", code, 4, 1, value)
        data += struct.pack("<HHIII", 51123, 2, 16, end, 0 if number == len(planes) else end + 16)
        data += plane.tobytes() + b'{"Frame": 0}   \0'
    header = (40 + len(text), 54773648, len(data), 0, 0, 0, 0, 2355492, len(text))
    data[:40] = struct.pack("<2sH9I", b"II", 42, *header)
    path.write_bytes(data + struct.pack(f"<{2 + len(index)}I", 3453623, len(planes), *index))
    return path


@pytest.mark.parametrize(("lost", "reason"), [(0, "its first 1 slice"), (2, "1 of its 4 planes")])
def test_micro_manager_lost_a_plane(tmp_path, lost, reason):
    planes = {(z, 0, 0): DATA[z] for z in range(4) if z != lost}
    assert reason in refusal_of(write_micro_manager(tmp_path / "a_MMStack.ome.tif", planes))


def test_micro_manager_stopped_in_a_later_time_point(tmp_path):
    planes = {(n % 4, n // 4, 0): DATA[n % 4] for n in range(6)}
    path = write_micro_manager(tmp_path / "a_MMStack.ome.tif", planes, Frames=3)
    assert np.array_equal(voxels_of(path, time=0)[0], DATA)
    with opened(path, time=1) as volume:
        assert "from time point 1 on" in volume.info.warnings[0]
        with pytest.raises(OSError, match="never written"):
            volume.read(volume.roi)


def test_micro_managers_positions_are_not_channels(tmp_path):
    stacks = [{(z, 0, place): DATA[z] + place for z in range(4)} for place in (0, 1)]
    both = write_micro_manager(tmp_path / "a_MMStack.ome.tif", stacks[0] | stacks[1], Positions=2)
    assert "holds 2 stage positions" in refusal_of(both)
    assert np.array_equal(voxels_of(both / "1"), DATA[None] + 1)
    for place, planes in enumerate(stacks):
        own = write_micro_manager(tmp_path / f"b_MMStack_Pos{place}.ome.tif", planes, Positions=2)
    assert np.array_equal(voxels_of(own), DATA[None] + 1)


def test_a_spacing_of_zero_needs_only_a_voxel_size(tmp_path):
    metadata = {"axes": "ZYX", "spacing": 0, "unit": "um"}
    path = files.write_tiff(tmp_path, DATA, imagej=True, metadata=metadata)
    assert "or set input.voxel_size." in refusal_of(path)
    assert placement_of(path, voxel_size=[3, 1, 1]) == ((3, 1, 1), (0, 0, 0), "um")
    files.write_tiff(tmp_path, DATA, imagej=True, metadata=metadata | {"zorigin": 2})
    assert "and input.offset" in refusal_of(path, voxel_size=[3, 1, 1])


def test_decimetres():
    assert convert(1, "decimeter", "mm") == convert(1, "dm", "mm") == 100


def test_an_archive_is_to_be_unpacked(tmp_path):
    (tmp_path / "raw.zarr.zip").touch()
    assert "Unpack it" in refusal_of(tmp_path / "raw.zarr.zip/s0")
