"""A parser for each metadata dialect: a convention for axes, voxel size, offset and units."""

from collections.abc import Callable, Iterable

from blockpredict.volumes.dialects import (
    axis_labels,
    bigdataviewer,
    cellmap,
    element_size,
    funke,
    header,
    imagej,
    n5_viewer,
    ome_tiff,
    ome_zarr,
    precomputed,
    tiff_tags,
)
from blockpredict.volumes.dialects.claim import Claim
from blockpredict.volumes.stored import StoredArray

# If dialects agree, the first one's numbers are used. Corners come before centres, which round.
DIALECTS: dict[str, Callable[[StoredArray], Iterable[Claim]]] = {
    "`resolution`, `voxel_size` or `offset`": funke.claims,
    "OME-Zarr `multiscales`": ome_zarr.claims,
    "`transform`": cellmap.claims,
    "`pixelResolution` or `downsamplingFactors`": n5_viewer.claims,
    "`element_size_um`": element_size.claims,
    "BigDataViewer's XML": bigdataviewer.claims,
    "precomputed `info`": precomputed.claims,
    "OME-XML": ome_tiff.claims,
    "ImageJ calibration": imagej.claims,
    "the TIFF's pixel size": tiff_tags.claims,
    "the file's header": header.claims,
    "axis labels": axis_labels.claims,
}


def claims_of(stored: StoredArray) -> list[Claim]:
    """Parse an array's metadata with every dialect.

    Malformed metadata becomes a claim with a `fault`, so that the config can override it.
    """
    found: list[Claim] = []
    for name, parse in DIALECTS.items():
        try:
            found.extend(parse(stored))
        except KeyError as error:
            found.append(Claim(name, fault=f"{error} is missing"))
        except (ValueError, TypeError, AttributeError, IndexError, SyntaxError) as error:
            found.append(Claim(name, fault=str(error)))
    return found
