model: {factory: net.py:build, weights: weights.safetensors, activation: sigmoid}
input: {path: raw.zarr/raw, normalize: zscore}
mask: raw.zarr/mask
output:
  - {path: out.zarr/image, dtype: uint8, layout: ome, levels: 2}
  - {path: out.zarr/values}
blocks: {shape: [4, 8, 8], retries: 0}
workers: {device: cpu}
