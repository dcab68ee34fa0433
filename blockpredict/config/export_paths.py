"""A TIFF or precomputed output is stored as zarr blocks in a folder beside it, then exported."""

import os

PRECOMPUTED = "precomputed://"
_TIFF_SUFFIXES = (".tif", ".tiff")
_BLOCKS_SUFFIX = ".blockpredict"
_PRECOMPUTED_SUFFIX = f".precomputed{_BLOCKS_SUFFIX}"


def blocks_path(path: str, is_precomputed: bool = False) -> str:
    """Return where the blocks of a local output are stored."""
    if is_precomputed:
        return path + _PRECOMPUTED_SUFFIX
    # A folder under such a name is a zarr output of an earlier release, or is refused later.
    is_tiff = path.lower().endswith(_TIFF_SUFFIXES) and not os.path.isdir(path)  # noqa: PTH112 (Path's raises without access)
    return path + _BLOCKS_SUFFIX if is_tiff else path


def stored_blocks(location: str) -> str | None:
    """Return the folder of blocks beside a TIFF or a precomputed volume, if it is there."""
    path = location.removeprefix(PRECOMPUTED).rstrip("/")
    return next(filter(os.path.isdir, {blocks_path(path), blocks_path(path, True)} - {path}), None)


def tiff_path(blocks: str) -> str | None:
    """Return the TIFF file that is made from the blocks at this path, if there is one."""
    file = blocks.removesuffix(_BLOCKS_SUFFIX)
    is_tiff = file != blocks and file.lower().endswith(_TIFF_SUFFIXES) and file.startswith("/")
    return file if is_tiff else None


def precomputed_path(blocks: str) -> str | None:
    """Return the precomputed volume that is made from the blocks at this path, if there is one."""
    volume = blocks.removesuffix(_PRECOMPUTED_SUFFIX)
    return volume if volume != blocks and volume.startswith("/") else None


def export_path(blocks: str) -> str | None:
    """Return the TIFF or the precomputed volume that is made from these blocks, if any."""
    return tiff_path(blocks) or precomputed_path(blocks)
