"""BigDataViewer's HDF5: a voxel size in the XML file beside it, and factors for each level.

Both list x first. Registrations are not offsets, just as OME-TIFF's stage positions are not.
"""

from collections.abc import Iterator
from xml.etree import ElementTree

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray
from blockpredict.volumes.units import exact


def claims(stored: StoredArray) -> Iterator[Claim]:
    view = stored.attributes.get("bigdataviewer")
    if view is None or stored.format != "hdf5":
        return
    factors = numbers(view["resolutions"][view["level"]][::-1]) or ()
    setups = ElementTree.fromstring(view["xml"] or "<none/>").iterfind(".//ViewSetups/ViewSetup")
    for setup in setups:
        size = setup.findtext("voxelSize/size")
        if size and int(setup.findtext("id", "")) == view["setup"]:
            pairs = zip(numbers(size.split()[::-1]) or (), factors, strict=True)
            yield Claim(
                "BigDataViewer's XML",
                voxel_size=tuple(float(exact(finest) * exact(factor)) for finest, factor in pairs),
                units=setup.findtext("voxelSize/unit"),
            )
            return
    if set(factors) != {1}:
        yield Claim(
            "BigDataViewer's `resolutions`",
            voxel_size=factors,
            implied_size=True,
            warning="has no XML file with its voxel size, so that of the finest level counts as 1",
        )
