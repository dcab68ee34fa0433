model: {file: net}
input: scan.nii
output: out.zarr/labels
blocks: {shape: [4, 8, 8]}
workers: {device: cpu}
