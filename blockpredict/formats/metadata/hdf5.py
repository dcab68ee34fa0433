"""The voxel size of an HDF5 dataset, as BigDataViewer and Fiji store it."""

from collections.abc import Iterator
from xml.etree import ElementTree

from blockpredict.geometry.units import exact
from blockpredict.volumes.metadata import ParsedMetadata, numbers
from blockpredict.volumes.stored import StoredArray


def bigdataviewer(stored: StoredArray) -> Iterator[ParsedMetadata]:
    """Parse the voxel size in the XML file beside it, and the factors of its level.

    Both list x first. Registrations are not offsets, just as OME-TIFF's stage positions are not.
    """
    view = stored.attributes.get("bigdataviewer")
    if view is None or stored.format != "hdf5":
        return
    factors = numbers(view["resolutions"][view["level"]][::-1]) or ()
    setups = ElementTree.fromstring(view["xml"] or "<none/>").iterfind(".//ViewSetups/ViewSetup")
    for setup in setups:
        size = setup.findtext("voxelSize/size")
        if size and int(setup.findtext("id", "")) == view["setup"]:
            pairs = zip(numbers(size.split()[::-1]) or (), factors, strict=True)
            yield ParsedMetadata(
                "BigDataViewer's XML",
                voxel_size=tuple(float(exact(finest) * exact(factor)) for finest, factor in pairs),
                units=setup.findtext("voxelSize/unit"),
            )
            return
    if set(factors) != {1}:
        yield ParsedMetadata(
            "BigDataViewer's `resolutions`",
            voxel_size=factors,
            implied_size=True,
            warning="has no XML file with its voxel size, so that of the finest level counts as 1",
        )


def element_size(stored: StoredArray) -> Iterator[ParsedMetadata]:
    """Parse `element_size_um` (Fiji's HDF5 plugin, PlantSeg): always z, y, x, in micrometres."""
    if size := numbers(stored.attributes.get("element_size_um")):
        yield ParsedMetadata("attribute `element_size_um`", voxel_size=size, units="um", zyx=True)
