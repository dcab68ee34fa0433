"""Reading a PNG image. The format can only be decoded whole."""

import io
from pathlib import Path

import numpy as np

# Not through `Image.open`, which refuses a 180-megapixel section as a decompression bomb.
from PIL.PngImagePlugin import PngImageFile

from blockpredict.errors import VolumeError
from blockpredict.formats.common.images import palette_doubts
from blockpredict.volumes.chunk_cache import ChunkCache
from blockpredict.volumes.stored import Slices, StoredArray

_DTYPES = {"1": "bool", "I": "uint16", "I;16": "uint16"}  # by Pillow's mode; else 8 bits
_BIT_DEPTH_AT = 24


def open_file(file: Path, inner: str) -> StoredArray:
    if inner:
        raise VolumeError(f"does not exist: {file.name} is a single image. End the path there.")
    return open_section(file, ChunkCache())


def open_section(file: Path, cache: ChunkCache) -> StoredArray:
    with file.open("rb") as stream:
        image = PngImageFile(stream)
        stream.seek(_BIT_DEPTH_AT)
        bits = stream.read(1)[0]
    dtype, bands = np.dtype(_DTYPES.get(image.mode, "uint8")), len(image.getbands())
    if bits > 8 * dtype.itemsize:
        raise VolumeError("has 16-bit colours, which Pillow cuts to 8 bits. Convert it to TIFF.")
    if image.n_frames > 1:
        raise VolumeError(f"is an animation of {image.n_frames} frames. Save each as a file.")
    shape = (image.height, image.width, bands)[: 2 + (bands > 1)]
    colours = bytes(image.palette.palette) if image.mode == "P" and image.palette else b""

    def decode() -> np.ndarray:
        try:
            data = file.read_bytes()
            PngImageFile(io.BytesIO(data)).verify()  # Decoding alone skips the checksums.
            return np.asarray(PngImageFile(io.BytesIO(data))).astype(dtype, copy=False)
        except (OSError, SyntaxError, ValueError) as error:
            raise OSError(f"{file} can't be read: {error}") from error

    def read(slices: Slices) -> np.ndarray:
        return cache.get(file, decode)[slices].copy()

    return StoredArray(
        format="png",
        shape=shape,
        dtype=dtype,
        read=read,
        chunks=shape,
        axis_names=("y", "x", "c")[: len(shape)],
        doubts=palette_doubts(np.frombuffer(colours, np.uint8).reshape(-1, 3)),
    )
