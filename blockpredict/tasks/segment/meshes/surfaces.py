"""Triangle meshes: finding them in a cell of labels, simplifying, joining and encoding them."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import DracoPy
import numpy as np
import pyfqmr
from bioimage_cpp.mesh import marching_cubes
from numpy.typing import NDArray
from scipy import ndimage

from blockpredict.geometry.blocks import Triple
from blockpredict.tasks.segment.meshes.layout import QUANTIZATION_BITS
from blockpredict.tasks.segment.ranges import first_of_each

STEPS = 2**QUANTIZATION_BITS - 1  # along a cell's edge
_MOST_ERROR = 3.0  # of a vertex: the sum of its squared distances to the triangles that it replaces
_PASSES = 8
_FEWEST_TRIANGLES = 24
_SIMPLIFIER = threading.Lock()  # pyfqmr keeps its mesh in global variables


class Mesh(NamedTuple):
    """Vertices as x, y, z, and triangles that turn anticlockwise as seen from outside."""

    vertices: NDArray[Any]
    faces: NDArray[Any]


def surface(inside: NDArray[np.bool_]) -> Mesh:
    """Return the surface between the voxels of a z, y, x mask, with their centres at integers."""
    # On masks, Lewiner's variant gives edges with four triangles.
    vertices, faces, _, _ = marching_cubes(inside, 0.5, method="lorensen")
    return Mesh(vertices[:, ::-1].astype(float), faces)


def simplified(mesh: Mesh) -> Mesh:
    """Return a mesh with fewer triangles and the same border, within about one unit of it."""
    if len(mesh.faces) <= _FEWEST_TRIANGLES:
        return mesh
    with _SIMPLIFIER:
        simplifier = pyfqmr.Simplify()
        simplifier.setMesh(*mesh)
        # Pass n allows an error of alpha * (n + K) ** aggressiveness.
        errors = {"alpha": _MOST_ERROR / _PASSES**2, "K": 1, "aggressiveness": 2}
        simplifier.simplify_mesh(
            _FEWEST_TRIANGLES,
            update_rate=3,
            max_iterations=_PASSES,
            verbose=False,
            preserve_border=True,
            **errors,
        )
        return Mesh(*simplifier.getMesh()[:2])


def pieces(labels: NDArray[Any], cell: Triple) -> Iterator[tuple[int, int, bytes]]:
    """Yield each label of a cell, with its number of voxels and its encoded surface, if any.

    The first layer of each axis counts for the cell before. The volume's end may cut it short.
    """
    flat = labels.ravel()
    starts = first_of_each(flat)  # runs are far fewer to sort than voxels
    ids, numbers = np.unique(flat[starts], return_inverse=True)
    steps = STEPS / np.array(cell[::-1])
    if len(ids) == 1:
        yield from [(int(ids[0]), labels[1:, 1:, 1:].size, b"")] if ids[0] else []
        return
    lengths = np.diff(starts, append=len(flat))
    dense = np.repeat(numbers.astype(np.int32) + 1, lengths).reshape(labels.shape)
    for number, box in enumerate(ndimage.find_objects(dense), 1):
        if label := int(ids[number - 1]):
            begin = [max(0, each.start - 1) for each in box]
            inside = dense[*(slice(b, s.stop + 1) for b, s in zip(begin, box, strict=True))]
            inside = inside == number
            vertices, faces = simplified(surface(inside))
            vertices = np.rint((vertices + begin[::-1]) * steps).clip(0, STEPS)
            voxels = int(np.count_nonzero(inside[1:, 1:, 1:]))
            yield label, voxels, encoded(Mesh(vertices, faces))


def joined(meshes: Sequence[Mesh]) -> Mesh:
    firsts = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes)])
    faces = [mesh.faces + first for mesh, first in zip(meshes, firsts, strict=False)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(faces))


def welded(mesh: Mesh) -> Mesh:
    """Make one of equal vertices, which are whole numbers below 2 ** 21."""
    keys = mesh.vertices.astype(np.int64) @ [1, 2**21, 2**42]
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    a, b, c = (faces := numbers[mesh.faces]).T
    return Mesh(mesh.vertices[firsts], faces[(a != b) & (b != c) & (c != a)])


def area(mesh: Mesh) -> float:
    a, b, c = (mesh.vertices.T.take(corners, 1) for corners in mesh.faces.T)
    (x, y, z), (u, v, w) = b - a, c - a  # `np.cross` takes twice as long
    return (
        float(np.sqrt((y * w - z * v) ** 2 + (z * u - x * w) ** 2 + (x * v - y * u) ** 2).sum()) / 2
    )


def encoded(mesh: Mesh) -> bytes:
    """Return Draco's bytes for a mesh whose vertices are whole numbers up to `STEPS`."""
    return bytes(DracoPy.encode(mesh.vertices.astype(np.uint32), mesh.faces))


def decoded(data: bytes) -> Mesh:
    mesh = DracoPy.decode(data)
    return Mesh(mesh.points.astype(float), mesh.faces.astype(np.int64))
