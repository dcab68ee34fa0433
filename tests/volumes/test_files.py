"""What an edit changes: digests, and the places of the files that differ."""

import itertools
import shutil
from types import SimpleNamespace

import h5py
import nibabel
import numpy as np
import pytest
import tensorstore as ts
import tifffile
import zarr
from funlib.geometry import Roi

from blockpredict.config import InputConfig, ModelConfig
from blockpredict.storage import listing
from blockpredict.volumes import volume as volume_module
from blockpredict.volumes.files import VolumeFiles
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.resampled import at_model_voxel_size
from blockpredict.volumes.turned import Turn, turned
from tests.volumes.files import (
    noise,
    opened,
    wrapped,
    write_hdf5,
    write_n5,
    write_precomputed,
    write_sections,
    write_tiff,
    write_zarr,
)

SHAPE, VOXEL = (6, 40, 56), (3, 17, 35)
SHARDING = {
    "@type": "neuroglancer_uint64_sharded_v1",
    "hash": "identity",
    "preshift_bits": 1,
    "minishard_bits": 1,
    "shard_bits": 4,
}


@pytest.fixture(autouse=True)
def settled_files(monkeypatch):
    monkeypatch.setattr(listing, "_FINE_TICK_NS", -1)
    monkeypatch.setattr(listing, "_COARSE_TICK_NS", -1)


def edit_zarr(path, voxel=VOXEL):
    zarr.open_array(path)[voxel] = 0


def edit_with(driver):
    def edit(path):
        store = ts.open({"driver": driver, "kvstore": f"file://{path}/"}).result()
        store.translate_to[0][VOXEL[::-1]] = 0

    return edit


def edit_section(path):
    section = noise(SHAPE)[3]
    section[VOXEL[1:]] = 0
    tifffile.imwrite(path / "new", section)
    (path / "new").replace(path / "s11.tif")


CHUNK = Roi((2, 16, 32), (2, 16, 16))
PRECOMPUTED = edit_with("neuroglancer_precomputed")
FOLDERS = {
    "zarr 2": (write_zarr, {}, edit_zarr, CHUNK),
    "zarr 3": (write_zarr, {"zarr_format": 3}, edit_zarr, CHUNK),
    "zarr shards": (
        write_zarr,
        {"zarr_format": 3, "shards": (2, 32, 32)},
        edit_zarr,
        Roi((2, 0, 32), (2, 32, 24)),
    ),
    "n5": (write_n5, {}, edit_with("n5"), CHUNK),
    "precomputed": (write_precomputed, {"voxel_offset": [-40, 3, 0]}, PRECOMPUTED, CHUNK),
    "precomputed shards": (
        write_precomputed,
        {"sharding": SHARDING},
        PRECOMPUTED,
        Roi((2, 0, 32), (2, 32, 24)),
    ),
    "sections": (write_sections, {}, edit_section, Roi((3, 0, 0), (1, 40, 56))),
}


def files_of(volume, roi=None, times=None):
    return VolumeFiles.of(volume, times, roi or volume.roi)


def places_after(edit, open_it, **part):
    before = files_of(open_it(), **part).listing()
    edit()
    files = files_of(open_it(), **part)
    return files.places(files.listing().differences(before))


@pytest.mark.parametrize("roi", [None, Roi(VOXEL, (1, 1, 1))])
@pytest.mark.parametrize("name", FOLDERS)
def test_an_edited_file_is_placed(tmp_path, name, roi):
    write, options, edit, box = FOLDERS[name]
    path = write(tmp_path, noise(SHAPE), **options)
    assert places_after(lambda: (path / "notes").touch(), lambda: opened(path), roi=roi) == []
    assert places_after(lambda: edit(path), lambda: opened(path), roi=roi) == [(None, box)]


def test_a_small_box_lists_only_its_chunks_and_the_metadata(tmp_path):
    volume = opened(write_zarr(tmp_path, noise(SHAPE)))
    found = files_of(volume, CHUNK).listing().differences(listing.Listing())
    assert {path for _, path in found} == {"", "1.1.2"}


def test_a_chunk_is_placed_in_time_and_other_channels_are_left_out(tmp_path):
    path = write_zarr(tmp_path, noise((3, 2, *SHAPE)), chunks=(1, 1, 2, 16, 16))

    def places(voxel):
        return places_after(
            lambda: edit_zarr(path, voxel),
            lambda: opened(path, axes=list("tczyx"), time="all", channels=[1]),
            times=range(3),
        )

    assert places((2, 0, *VOXEL)) == []
    assert places((2, 1, *VOXEL)) == [(2, CHUNK)]


def test_a_lost_chunk_is_placed_but_metadata_or_a_lost_section_may_be_anywhere(tmp_path):
    path, folder = write_zarr(tmp_path, noise(SHAPE)), write_sections(tmp_path, noise(SHAPE))
    assert places_after((path / "1.1.2").unlink, lambda: opened(path)) == [(None, CHUNK)]
    assert (
        places_after(lambda: zarr.open_array(path).attrs.put({"a": 1}), lambda: opened(path))
        is None
    )
    assert places_after((folder / "s9.tif").unlink, lambda: opened(folder, gaps="ignore")) is None


def resampled(path, size, **config):
    setting = InputConfig(path=path, voxel_size=[4, 4, 4], **config)
    config = SimpleNamespace(model=ModelConfig(file="x.pt", voxel_size=size), input=[setting])
    return at_model_voxel_size([opened(path, voxel_size=[4, 4, 4])], config)[0]


DERIVED = {
    "plain": opened,
    "turned": lambda path: turned(opened(path), Turn((2, 0, 1), (True, False, True))),
    "coarser": lambda path: resampled(path, [4, 10, 6]),
    "finer": lambda path: resampled(path, [3, 3, 4]),
    "nearest": lambda path: resampled(path, [8, 3, 12], resample="nearest"),
    "channels": lambda path: opened([path.with_name("other"), path]),
}


@pytest.mark.parametrize("name", DERIVED)
def test_voxels_change_only_with_the_digest_and_that_only_at_the_places(tmp_path, name):
    path = write_zarr(tmp_path, noise(SHAPE))
    write_zarr(tmp_path, noise(SHAPE), name="other")
    whole = DERIVED[name](path).roi
    corners = itertools.product(*(range(0, n, -(-n // 4)) for n in whole.shape))
    boxes = [Roi(corner, [-(-n // 4) for n in whole.shape]).intersect(whole) for corner in corners]

    def states():
        volume = DERIVED[name](path)
        return [(volume.digest(box), volume.read(box).tobytes()) for box in boxes]

    before = states()
    places = places_after(lambda: edit_zarr(path, CHUNK.to_slices()), lambda: DERIVED[name](path))
    changes = [(a[0] != b[0], a[1] != b[1]) for a, b in zip(before, states(), strict=True)]
    assert 0 < sum(digest for digest, _ in changes) < len(boxes) / 2
    for box, (digest, voxels) in zip(boxes, changes, strict=True):
        assert voxels <= digest <= any(box.intersects(roi) for _, roi in places)


def test_a_digest_is_the_same_in_any_format_and_read_in_bounded_boxes(tmp_path, monkeypatch):
    monkeypatch.setattr(volume_module, "_HASHED_BYTES", 2000)
    data, roi = noise(SHAPE), Roi((1, -5, 3), (4, 30, 90))
    paths = [write(tmp_path, data) for write in (write_zarr, write_tiff, write_sections, write_n5)]
    paths.append(shutil.copytree(paths[0], tmp_path / "copy"))
    assert {opened(path).digest(roi) for path in paths} == {wrapped(data).digest(roi)}
    before, data[4, 24, 55] = wrapped(data).digest(roi), 0
    assert wrapped(data).digest(roi) != before
    assert wrapped(data).digest(roi + 100) != 0


def test_only_the_chosen_channels_and_time_of_channel_files_count(tmp_path):
    paths = [write_zarr(tmp_path, noise((2, 2, *SHAPE)), name=name) for name in "ab"]

    def second_time():
        return opened(paths, axes=list("tczyx"), time=0, channels=[3]).at_time(1)

    before = second_time().digest(CHUNK)
    for path, place in ((paths[0], (1, 1)), (paths[1], (1, 0)), (paths[1], (0, 1))):
        edit_zarr(path, (*place, *VOXEL))
    assert second_time().digest(CHUNK) == before
    edit_zarr(paths[1], (1, 1, *VOXEL))
    assert second_time().digest(CHUNK) != before
    [(part, box)] = second_time().stored_parts(CHUNK)
    stored = zarr.open_array(paths[1])[1, :, *CHUNK.to_slices()]
    assert np.array_equal(part.with_all_channels().read(box), stored)


@pytest.mark.parametrize(
    ("pad", "read"),
    [("zeros", (0, 2)), ("edge", (0, 2)), ("reflect", (0, 5)), ("symmetric", (0, 4))],
)
def test_unpadded_is_what_padding_reads(pad, read):
    box = wrapped(noise(SHAPE)).unpadded(Roi((0, 0, -4), (1, 1, 6)), pad)
    assert (box.begin[2], box.end[2]) == read


def test_the_voxels_of_a_coarser_mask_under_a_box():
    volume = wrapped(noise(SHAPE), voxel_size=[2, 2, 2], offset=[0, 0, 10])
    mask = Mask(volume, (1, 1, 1), (0, 0, 0), None)
    assert mask.voxels_under(Roi((1, 4, 0), (2, 4, 13))) == Roi((0, 2, 0), (2, 2, 2))
    assert mask.voxels_under(Roi((0, 0, 0), (4, 4, 10))).empty


def test_one_file_is_its_own_root_and_memory_has_none(tmp_path):
    nibabel.save(nibabel.Nifti1Image(noise(SHAPE), np.eye(4)), tmp_path / "a.nii")
    for path in (tmp_path / "a.nii", write_tiff(tmp_path, noise(SHAPE), ome=True)):
        files = files_of(opened(path))
        assert (files.roots, files.places([(0, "")])) == ([str(path)], None)
    assert files_of(wrapped(noise(SHAPE))) is None


def test_hdf5_lists_virtual_sources_and_gives_up_on_external_ones(tmp_path):
    write_hdf5(tmp_path, noise(SHAPE))
    layout = h5py.VirtualLayout(SHAPE, "uint16")
    layout[...] = h5py.VirtualSource("data.h5", "volumes/raw", SHAPE)
    with h5py.File(tmp_path / "top.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["link"] = h5py.ExternalLink("data.h5", "volumes/raw")
        file.create_dataset("raw", data=noise(SHAPE), external=[(tmp_path / "raw", 0, 10**6)])
    roots = files_of(opened(tmp_path / "top.h5/virtual")).roots
    assert roots == [str(tmp_path / name) for name in ("data.h5", "top.h5")]
    assert files_of(opened(tmp_path / "top.h5/link")) is None
    assert files_of(opened(tmp_path / "top.h5/raw")) is None


def test_an_ome_tiff_lists_every_file_of_its_set(tmp_path):
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID>'
        "</TiffData>"
        for z in range(2)
    )
    for z in range(2):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels DimensionOrder="XYZCT" Type="uint16" '
            f'SizeX="56" SizeY="40" SizeZ="2" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        write_tiff(tmp_path, noise(SHAPE)[z], f"{z}.ome.tif", description=xml, metadata=None)
    roots = files_of(opened(tmp_path / "0.ome.tif")).roots
    assert roots == [str(tmp_path / f"{z}.ome.tif") for z in range(2)]
