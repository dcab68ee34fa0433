segment: {method: agglomerate, boundaries: true, threshold: 0.6}
input: raw.zarr/raw
output: {path: out.zarr/cells, table: cells.csv}
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
