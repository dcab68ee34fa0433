"""Segments a volume in memory: `components INPUT OUTPUT`, or `waterz INPUT OUTPUT THRESHOLD...`.

Each threshold of waterz gives an array OUTPUT/THRESHOLD.
"""

import sys

import numpy as np
import tensorstore as ts
from scipy import ndimage

_SEED_DISTANCE = 10  # as in lsd's scripts


def read(path: str) -> np.ndarray:
    return ts.open(f"file://{path}/").result().read().result()


def write(path: str, labels: np.ndarray) -> None:
    metadata = {"compressor": {"id": "zstd", "level": 1}, "chunks": [100] * 3}
    spec = {"driver": "zarr", "kvstore": f"file://{path}/", "metadata": metadata}
    array = ts.open(spec, create=True, shape=labels.shape, dtype=labels.dtype).result()
    array.write(labels, can_reference_source_data_indefinitely=True).result()


def components(source: str, target: str) -> None:
    write(target, ndimage.label(read(source) > 127, output=np.uint32)[0])


def fragments_and_waterz(source: str, target: str, *thresholds: str) -> None:
    """Flood from the peaks of the distance to a boundary, and merge by mean affinity."""
    import waterz
    from skimage.segmentation import watershed

    affinities = read(source) / np.float32(255)
    depth = ndimage.distance_transform_edt(affinities.mean(0) > 0.5)
    peaks = ndimage.label(depth == ndimage.maximum_filter(depth, _SEED_DISTANCE))[0]
    fragments = watershed(-depth, peaks).astype(np.uint64)
    falling = sorted(thresholds, key=float, reverse=True)
    scores = [1 - float(threshold) for threshold in falling]
    results = waterz.agglomerate(affinities, scores, fragments=fragments)
    for threshold, labels in zip(falling, results, strict=True):
        write(f"{target}/{threshold}", labels)


if __name__ == "__main__":
    {"components": components, "waterz": fragments_and_waterz}[sys.argv[1]](*sys.argv[2:])
