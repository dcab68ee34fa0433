"""One object's levels of detail, made from its pieces in one pass, and their manifest."""

import contextlib
import itertools
import shutil
import tempfile
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.meshes.layout import Layout
from blockpredict.tasks.segment.meshes.surfaces import (
    STEPS,
    Mesh,
    area,
    decoded,
    encoded,
    joined,
    simplified,
    welded,
)
from blockpredict.tasks.segment.ranges import first_of_each

_TOP_LEVEL = 6  # `welded` takes no larger node than the one below it
MOST_TRIANGLES = 2**18  # of a coarser node. A level that needs more is left out, to bound memory.
_SMALL_BYTES = 1024  # an object of no more needs no coarser level
_MOST_KEPT = 0.75  # of the bytes of the level below, for the top level to be worth having
_LEAST_AREA = 0.7  # of a piece that is left by simplifying. Any less, and thin branches are gone.
_HELD_BYTES = 1 << 20  # of each level; the rest waits in a file


def z_order(cells: NDArray[Any]) -> NDArray[np.int64]:
    """Return the place of x, y, z cells on the Z-curve."""
    code = np.zeros(len(cells), np.int64)
    for bit in range(int(cells.max()).bit_length()):
        code |= (cells >> bit & 1) @ [1, 2, 4] << 3 * bit
    return code


def write_object(
    file: IO[bytes],
    layout: Layout,
    pieces: NDArray[Any],
    read: Callable[[Any], bytes],
    scratch: Path | None,
) -> bytes:
    """Write the nodes of all levels of an object, and return its manifest.

    `pieces` are rows with a `cell` and a `size`, of which `read` returns the encoded mesh.
    """
    codes = z_order(pieces["cell"])
    order, size = codes.argsort(), int(pieces["size"].sum())
    # The top level's nodes are twice as large as the object.
    top = min(_TOP_LEVEL, int(np.ptp(pieces["cell"], axis=0).max()).bit_length() + 1)
    folder = str(scratch) if scratch else None
    with contextlib.ExitStack() as stack:
        coarser = [
            stack.enter_context(tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=folder))
            for _ in range(top if size > _SMALL_BYTES else 0)
        ]
        levels = _Levels(layout, pieces[order], codes[order], read, [file, *coarser])
        levels.children(len(coarser) + 1, 0, len(pieces))
        nodes = [np.array(each).reshape(-1, 4) for each in levels.nodes[: levels.top + 1]]
        while len(nodes) > 1 and nodes[-1][:, 3].sum() > _MOST_KEPT * nodes[-2][:, 3].sum():
            nodes.pop()
        for spool in coarser[: len(nodes) - 1]:
            spool.seek(0)
            shutil.copyfileobj(spool, file)
    voxel, count = np.array(layout.voxel_size[::-1]), len(nodes)
    parts = [
        np.array([voxel * layout.cell[::-1], -voxel / 2], "<f4"),
        np.array(count, "<u4"),
        np.array([*2 ** np.arange(count), *[0] * 3 * count], "<f4"),  # scales, and no offsets
        np.array([len(each) for each in nodes], "<u4"),
        *(each.T.astype("<u4") for each in nodes),
    ]
    return b"".join(part.tobytes() for part in parts)


class _Levels:
    """Walks an octree depth first, so that it holds at most eight meshes of each level.

    A node's mesh is that of each child, simplified apart, since no triangle may cross between
    them. Vertices count in the steps of a cell, from the node's corner.
    """

    def __init__(
        self,
        layout: Layout,
        pieces: NDArray[Any],
        codes: NDArray[np.int64],
        read: Callable[[Any], bytes],
        files: list[IO[bytes]],
    ) -> None:
        self._pieces, self._codes, self._read, self._files = pieces, codes, read, files
        self._voxel, self._cell = np.array(layout.voxel_size[::-1]), np.array(layout.cell[::-1])
        self.top = len(files) - 1
        self.nodes = [array("I") for _ in files]  # x, y, z and size of each

    def children(self, level: int, begin: int, end: int) -> list[Mesh]:
        """Write all nodes below the one that has these pieces, and return the parts of its mesh."""
        firsts = first_of_each(self._codes[begin:end] >> 3 * (level - 1)) + begin
        parts = []
        for first, last in itertools.pairwise([*firsts.tolist(), end]):
            place = self._pieces["cell"][first] >> level - 1
            if (child := self._node(level - 1, place, first, last)) is not None:
                vertices, faces = self._coarsened(child, level)
                parts.append(Mesh(vertices + (place & 1) * (STEPS << level - 1), faces))
                if sum(len(part.faces) for part in parts) > MOST_TRIANGLES:
                    self.top = level - 1
        return parts

    def _node(self, level: int, place: NDArray[Any], begin: int, end: int) -> Mesh | None:
        """Write a node and all below it. Return its mesh if the level above needs it."""
        if level:
            parts = self.children(level, begin, end)
            if level > self.top:
                return None
            mesh = joined(parts)
            data = encoded(Mesh(np.rint(mesh.vertices / 2**level), mesh.faces))
        else:
            data = self._read(self._pieces[begin])
        self._files[level].write(data)
        self.nodes[level].extend([*place.tolist(), len(data)])
        if level >= self.top:
            return None
        return welded(mesh) if level else decoded(data)

    def _coarsened(self, child: Mesh, level: int) -> Mesh:
        # As in a pyramid, the short sides of a voxel grow first.
        scale = self._cell * self._voxel / np.maximum(self._voxel, 2**level) / STEPS
        fine = Mesh(child.vertices * scale, child.faces)
        coarse = simplified(fine)
        if coarse is fine or area(coarse) < _LEAST_AREA * area(fine):
            return child
        return Mesh(np.rint(coarse.vertices / scale).clip(0, STEPS << level - 1), coarse.faces)
