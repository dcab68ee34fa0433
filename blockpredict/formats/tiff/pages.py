"""Reading part of one TIFF page, from only the strips, tiles or rows that hold it.

tifffile's zarr store is not used: it returns the fill value for a page that was never written,
decodes every page like the first, and reads a whole strip for any part of it.

A page's axes are tifffile's normal form: separate samples, depth, y, x, interleaved samples.
Each read opens the file again, so threads share no file position.
"""

import itertools
import math
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile

from blockpredict.errors import VolumeError
from blockpredict.volumes.chunk_cache import ChunkCache
from blockpredict.volumes.stored import Slices, shape_of

_RAW_SEGMENT_SIDE = 256
_SKIPPED_BYTES = 8192  # between two rows: less is quicker to read than to seek over


class Page:
    """One TIFF page, of which any box can be read.

    `start` overrides the file offset of uncompressed data, because a large ImageJ stack has tags
    for only its first page.
    """

    def __init__(self, page: tifffile.TiffPage, start: int | None = None) -> None:
        if page.dtype is None:
            raise VolumeError(f"has {page.bitspersample}-bit samples of no known type. Convert it.")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise VolumeError(
                f"is compressed with {name}, which can't be decoded. Install imagecodecs."
            )
        self.shape = tuple(page.shaped)
        self.dtype = np.dtype(page.dtype)
        self._file = Path(page.parent.filehandle.path)
        self._stored_dtype = self.dtype.newbyteorder(page.parent.byteorder)
        self._offsets, self._counts = page.dataoffsets, page.databytecounts
        self._has_segments = any(self._counts)
        self._start, self._nodata = None, page.nodata
        if page.is_final and page.dataoffsets[0] and sum(self._counts) >= page.nbytes:
            self._start = page.dataoffsets[0] if start is None else start
            segment = (1, _RAW_SEGMENT_SIDE, _RAW_SEGMENT_SIDE)
        elif page.is_tiled:
            segment = (page.tiledepth, page.tilelength, page.tilewidth)
        else:
            segment = (1, page.rowsperstrip, page.imagewidth)
        self.segment = (1, *segment, self.shape[4])
        self._decode = partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)

    def read(self, slices: Slices, cache: ChunkCache) -> np.ndarray:
        voxels = np.empty(shape_of(slices), self.dtype)
        try:
            with self._file.open("rb", buffering=0) as file:
                if self._start is None:
                    self._fill_from_segments(voxels, slices, file, cache)
                else:
                    self._fill_from_rows(voxels, slices, file, self._start)
        except Exception as error:  # Each codec has its own errors, and none names the file.
            raise OSError(f"{self._file} can't be read: {error}") from error
        return voxels

    def _fill_from_rows(self, voxels: np.ndarray, slices: Slices, file: BinaryIO, at: int) -> None:
        _, depth, height, width, samples = self.shape
        pixel = samples * self.dtype.itemsize
        rows, columns = voxels.shape[2:4]
        by_row = (width - columns) * pixel > _SKIPPED_BYTES
        for sample, z in np.ndindex(voxels.shape[:2]):
            plane = (slices[0].start + sample) * depth + slices[1].start + z
            top = at + (plane * height + slices[2].start) * width * pixel
            if by_row:
                starts = (top + (row * width + slices[3].start) * pixel for row in range(rows))
                data = b"".join(_bytes_at(file, start, columns * pixel) for start in starts)
            else:
                data = _bytes_at(file, top, rows * width * pixel)
            band = np.frombuffer(data, self._stored_dtype).reshape(rows, -1, samples)
            voxels[sample, z] = band[:, slice(None) if by_row else slices[3], slices[4]]

    def _fill_from_segments(
        self, voxels: np.ndarray, slices: Slices, file: BinaryIO, cache: ChunkCache
    ) -> None:
        grid = [math.ceil(n / side) for n, side in zip(self.shape, self.segment, strict=True)]
        axes = list(zip(slices, self.segment, strict=True))
        for cell in itertools.product(*(range(s.start // n, -(-s.stop // n)) for s, n in axes)):
            index = int(np.ravel_multi_index(cell, grid))
            key = (self._file, self._offsets[index], self._counts[index])
            segment = cache.get(key, partial(self._decoded, file, index))
            source, target = [], []
            for (wanted, side), position in zip(axes, cell, strict=True):
                corner = position * side
                begin, end = max(wanted.start, corner), min(wanted.stop, corner + side)
                source.append(slice(begin - corner, end - corner))
                target.append(slice(begin - wanted.start, end - wanted.start))
            part = voxels[tuple(target)]
            # Not broadcast: a segment that is too short must fail.
            part[...] = segment[tuple(source)].reshape(part.shape)

    def _decoded(self, file: BinaryIO, index: int) -> np.ndarray:
        offset, count = self._offsets[index], self._counts[index]
        segment = None
        # A sparse page leaves out its empty segments. One with no segment at all was not finished.
        if not count and self._has_segments:
            return np.full(self.segment, self._nodata, self.dtype)
        if offset and count:
            segment = self._decode(_bytes_at(file, offset, count), index)[0]
        if segment is None:
            raise ValueError(f"strip or tile {index} of a page was never written")
        return np.asarray(segment)[np.newaxis]


def _bytes_at(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    data = file.read(count)
    while len(data) < count:
        if not (more := file.read(count - len(data))):
            raise ValueError("it is cut short")
        data += more
    return data
