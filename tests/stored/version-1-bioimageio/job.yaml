model: {file: package.zip}
input: raw.zarr/raw
output: out.zarr/values
blocks: {shape: [4, 8, 8], retries: 0}
workers: {device: cpu}
