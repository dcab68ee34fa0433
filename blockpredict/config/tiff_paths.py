"""An output named like a TIFF file is stored as blocks in a folder beside it, and then exported."""

import os

_TIFF_SUFFIXES = (".tif", ".tiff")
_BLOCKS_SUFFIX = ".blockpredict"


def blocks_path(path: str) -> str:
    """Return where the blocks of a local output are stored."""
    # A folder under such a name is a zarr output of an earlier release, or is refused later.
    is_tiff = path.lower().endswith(_TIFF_SUFFIXES) and not os.path.isdir(path)  # noqa: PTH112 (Path's raises without access)
    return path + _BLOCKS_SUFFIX if is_tiff else path


def tiff_path(blocks: str) -> str | None:
    """Return the TIFF file that is made from the blocks at this path, if there is one."""
    file = blocks.removesuffix(_BLOCKS_SUFFIX)
    is_tiff = file != blocks and file.lower().endswith(_TIFF_SUFFIXES) and file.startswith("/")
    return file if is_tiff else None
