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
    # Not searched: the tiles with the least context that fit in 24 GB.
    "production-large": {
        "volara": Tiling((72, 324, 648)),
        "gunpowder": Tiling((72, 324, 648)),
        "dask": Tiling((72, 324, 648)),
    },
    # Not searched: a single window is the only one that has no overlap to compute twice.
    "padded": {"monai": Tiling((256, 512, 512))},
}
