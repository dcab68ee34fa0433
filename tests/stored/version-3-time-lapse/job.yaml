model: {factory: net.py:build, weights: weights.safetensors, activation: sigmoid}
input: {path: raw.zarr, time: all, normalize: zscore}
output: {path: out.zarr, layout: ome}
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
