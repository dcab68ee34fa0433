"""Reading traced neurons from SWC files, in the dialects that tracing tools write."""

import codecs
import glob
import gzip
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray

from blockpredict.errors import RefusedError, describe

_SUFFIXES = (".swc", ".eswc", ".swc.gz")
_COLUMNS = "id, type, x, y, z, radius and parent"


@dataclass(frozen=True)
class Skeletons:
    """The nodes of all traced neurons."""

    places: NDArray[np.float64]  # z, y, x
    parents: NDArray[np.int64]  # a root is its own
    neurons: NDArray[np.int64]
    warnings: tuple[str, ...] = ()


def read_skeletons(path: str) -> Skeletons:
    """Read a file, folder, pattern or zip. Each file is a neuron, or each tree of a sole file."""
    try:
        files = [_parse(name, content) for name, content in _contents(path)]
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RefusedError(f"--skeletons {path} can't be read: {describe(error)}") from error
    if not (files := [each for each in files if len(each.parents)]):
        raise RefusedError(
            f"--skeletons {path} has no SWC file with a node. "
            "Give a file, or a folder, pattern or zip of them."
        )
    forests = sum(len(np.unique(each.neurons)) > 1 for each in files)
    if len(files) == 1:
        note = f"Each tree in {path} counts as a neuron. With several files, each file does."
        return replace(files[0], warnings=(note,) * forests)
    sizes = [len(each.parents) for each in files]
    starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    note = f"{forests:,} file(s) have several trees. Those of a file count as one neuron."
    return Skeletons(
        np.concatenate([each.places for each in files]),
        np.concatenate([each.parents for each in files]) + starts,
        starts,
        (note,) * bool(forests),
    )


def roots_of(parents: NDArray[np.int64]) -> NDArray[np.int64]:
    """Follow the parents of each node to its root, or into a cycle."""
    for _ in range(len(parents).bit_length()):
        parents = parents[parents]
    return parents


def _contents(path: str) -> Iterator[tuple[str, bytes]]:
    path = os.path.expanduser(path)  # noqa: PTH111 (Path's raises on ~unknown)
    given = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))  # noqa: PTH110, PTH207 (text)
    if not given:
        raise RefusedError(f"--skeletons {path} does not exist. Correct the path.")
    for place in map(Path, given):
        if place.is_dir():
            files = sorted(each for each in place.rglob("*") if _is_swc(each.relative_to(place)))
            yield from map(_content, files)
        elif place.suffix.lower() == ".zip":
            with zipfile.ZipFile(place) as archive:
                names = sorted(name for name in archive.namelist() if _is_swc(PurePath(name)))
                yield from ((f"{place}/{name}", archive.read(name)) for name in names)
        elif given == [path] or _is_swc(PurePath(place.name)):
            yield _content(place)


def _content(file: Path) -> tuple[str, bytes]:
    return str(file), file.read_bytes()


def _is_swc(file: PurePath) -> bool:
    """Hidden files are a Mac's attributes, or an editor's copies."""
    return file.name.lower().endswith(_SUFFIXES) and not any(p[0] == "." for p in file.parts)


def _parse(name: str, content: bytes) -> Skeletons:
    """Read one file. Each tree is a neuron."""

    def malformed(line: int, problem: str) -> RefusedError:
        return RefusedError(f"{name}, line {line}: {problem}. Correct the file.")

    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    nodes: dict[int, int] = {}  # the row of each id
    places, parent_ids, lines, offset = [], [], list[int](), [0.0] * 3
    for line, raw in enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        text, _, comment = raw.decode(errors="replace").replace(",", " ").partition("#")
        fields, words = text.split(), comment.split()
        try:
            if words[:1] == ["OFFSET"] and len(words) == 4:  # Janelia's nodes count from it
                offset = _place(words[1:])
            if not fields or (not nodes and _are_titles(fields)):
                continue
            if len(fields) < 7:
                raise ValueError(f"it has {len(fields)} field(s), and a node needs {_COLUMNS}")
            node = _id(fields[0])
            places.append(_place(fields[2:5]))
            parent_ids.append(_id(fields[6]))
        except ValueError as error:
            raise malformed(line, str(error)) from None
        if node in nodes:
            raise malformed(line, f"node {node} is also on line {lines[nodes[node]]}")
        nodes[node] = len(lines)
        lines.append(line)
    for line, parent in zip(lines, parent_ids, strict=True):
        if parent > 0 and parent not in nodes:  # some tools give roots the parent 0
            raise malformed(line, f"there is no node {parent}, which is this one's parent")
    parents = np.array([nodes.get(parent, row) for row, parent in enumerate(parent_ids)], np.int64)
    roots = roots_of(parents)
    if len(in_cycle := roots[parents[roots] != roots]):
        raise malformed(lines[in_cycle.min()], "this node is its own ancestor")
    return Skeletons(np.reshape(places, (-1, 3)) + offset, parents, roots)


def _are_titles(fields: list[str]) -> bool:
    return [field.strip('"').lower() for field in fields[2:5]] == ["x", "y", "z"]


def _place(fields: list[str]) -> list[float]:
    return [_number(field) for field in reversed(fields)]


def _number(field: str) -> float:
    try:
        if math.isfinite(value := float(field)):
            return value
    except ValueError:
        pass
    raise ValueError(f"{field!r:.40} is not a number")


def _id(field: str) -> int:
    """MATLAB and numpy write ids as 1.000000."""
    if field.lstrip("-").isdecimal():
        return int(field)
    if not (value := _number(field)).is_integer():
        raise ValueError(f"the id {field} is not a whole number; the columns are {_COLUMNS}")
    return int(value)
