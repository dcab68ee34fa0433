"""Taking apart the paths and URLs that name volumes."""

import re
from pathlib import Path


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]*://", path) is not None


def split_at_file(path: str) -> tuple[Path | None, str]:
    """Split `a.h5/volumes/raw` into the file (None if there is none) and the path inside it."""
    whole = Path(path)
    for candidate in (whole, *whole.parents):
        if candidate.is_file():
            return candidate, "/".join(whole.relative_to(candidate).parts)
    return None, ""


def is_pattern(path: Path) -> bool:
    """Return whether the path ends in a glob pattern, like `sections/raw_*.tif`."""
    return any(mark in path.name for mark in "*?") and not path.exists()


def plain_location(location: str) -> str:
    """Remove neuroglancer's format prefix, such as `precomputed://`, from a URL."""
    return re.sub(r"^(precomputed|n5|zarr[23]?)://(?=(https?|gs|s3)://)", "", location)
