model: {factory: net.py:build, weights: weights.safetensors, activation: sigmoid}
input: raw.zarr/raw
output: {path: "precomputed://values", dtype: uint8, levels: 2}
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
