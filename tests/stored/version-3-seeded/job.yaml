segment: {method: seeded, threshold: 0.3, seed_below: 0.45, steps: 3}
input: raw.zarr/raw
output: out.zarr/cells
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
