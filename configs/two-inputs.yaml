# A second net sees the raw data and what a first run predicted. That run must be complete.
model:
  factory: refine.py:RefineUNet   # forward(raw, lsds)
  weights: refine_checkpoint
input:                            # the model's arguments, in order; aligned in world space
  - path: raw.zarr/volumes/raw
    normalize: {from: [0, 255], to: [-1, 1]}
  - path: prediction.zarr/lsds    # uint8, so 0..255 becomes 0..1 again
output:
  path: prediction.zarr/affs
  dtype: uint8
