model: {factory: net.py:build, weights: weights.safetensors, input_shape: [6, 10, 10], statistics: fixed}
input: raw.zarr/raw
output: out.zarr/values
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
