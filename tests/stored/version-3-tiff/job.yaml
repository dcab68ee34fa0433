model: {factory: net.py:build, weights: weights.safetensors, activation: sigmoid}
input: raw.zarr/raw
output: {path: values.ome.tif, dtype: uint8}
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
