"""A parser for each way of writing down an array's axes, voxel size, offset and units."""

from collections.abc import Callable, Iterable

from blockpredict.volumes.dialects import (
    axis_labels,
    bigdataviewer,
    cellmap,
    element_size,
    funke,
    imagej,
    n5_viewer,
    ome_tiff,
    ome_zarr,
    precomputed,
)
from blockpredict.volumes.dialects.claim import Claim
from blockpredict.volumes.stored import StoredArray

# Of dialects that agree, the first gives the numbers: corners come before centres, which round.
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
    "axis labels": axis_labels.claims,
}


def claims_of(stored: StoredArray) -> list[Claim]:
    """What every dialect says. Malformed metadata is a claim too, so the config can override it."""
    found: list[Claim] = []
    for name, parse in DIALECTS.items():
        try:
            found.extend(parse(stored))
        except KeyError as error:
            found.append(Claim(name, fault=f"{error} is missing"))
        except (ValueError, TypeError, AttributeError, IndexError, SyntaxError) as error:
            found.append(Claim(name, fault=str(error)))
    return found
