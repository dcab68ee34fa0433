# The least that a job needs. Paths start at this file's folder.
# Context, tiles, blocks and chunks are worked out; `blockpredict plan` shows them.
model: {file: unet.pt2}
input: raw.zarr/volumes/raw
output: prediction.zarr/affs
