"""Each peer's fastest tiling on two cores of an AMD EPYC.

Caches and core counts move the best tile. `python -m benchmarks --search` finds it for another
machine, uses it, and prints the lines for this file.
"""

from benchmarks.entries import TUNED, Tiling

_STOCK = ("volara", "gunpowder", "dask")
BEST_TILES = {
    "small": {
        "volara": Tiling((68, 68, 88)),
        "gunpowder": Tiling((68, 68, 88)),
        "dask": Tiling((68, 68, 88), parallel=2),
        # Searched in float32.
        **dict.fromkeys(("openvino", "openvino-bfloat16"), Tiling((172, 172, 340))),
        **dict.fromkeys(("torch", "torch-bfloat16"), Tiling((340, 340, 340))),
    },
    # With this much context, nothing beats one pass over the whole volume.
    "production": dict.fromkeys((*_STOCK, *TUNED), Tiling((36, 324, 324))),
    # Not searched: the tiles with the least context that fit in 24 GB. A pass takes about 230 bytes
    # for each input voxel in float32, and 120 in bfloat16.
    "production-large": {
        **dict.fromkeys((*_STOCK, "torch", "openvino"), Tiling((72, 324, 648))),
        **dict.fromkeys(("torch-bfloat16", "openvino-bfloat16"), Tiling((72, 648, 648))),
    },
    # Not searched: a single window is the only one that has no overlap to compute twice.
    "padded": dict.fromkeys(("monai", *TUNED), Tiling((256, 512, 512))),
    # The window is part of the model, so only the batch is free. By timed passes over 1 and 2.
    "instance": {
        **dict.fromkeys(("monai", "torch", "torch-bfloat16"), Tiling((96, 96, 96), parallel=2)),
        **dict.fromkeys(("openvino", "openvino-bfloat16"), Tiling((96, 96, 96))),
    },
}
