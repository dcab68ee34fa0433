steps:
  values:
    model: {factory: net.py:build, weights: weights.safetensors, activation: sigmoid}
    input: {path: raw.zarr/raw, normalize: zscore}
    output: out.zarr/values
  cells:
    segment: {method: components}
    input: {path: out.zarr/values, channels: [0]}
    output: {path: out.zarr/cells, table: cells.csv}
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
