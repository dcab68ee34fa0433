"""Each peer's fastest tiling on two cores of an AMD EPYC.

Caches and core counts move the best tile. `python -m benchmarks --search` finds it for another
machine, uses it, and prints the lines for this file.
"""

from benchmarks.entries import Tiling

BEST_TILES = {
    "small": {
        "volara": Tiling((68, 68, 88)),
        "gunpowder": Tiling((68, 68, 88)),
        "dask": Tiling((68, 68, 88), parallel=2),
    },
    # With this much context, nothing beats one pass over the whole volume.
    "production": {
        "volara": Tiling((36, 324, 324)),
        "gunpowder": Tiling((36, 324, 324)),
        "dask": Tiling((36, 324, 324)),
    },
}
