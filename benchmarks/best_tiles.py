"""Each peer's fastest tiling, as `python -m benchmarks --search` found it."""

from benchmarks.entries import Tiling

BEST_TILES: dict[str, dict[str, Tiling]] = {}
