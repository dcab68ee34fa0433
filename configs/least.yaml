# The smallest config. Paths are relative to this file's folder.
# Context, tiles, blocks and chunks are chosen automatically; `blockpredict plan` shows them.
model: {file: unet.pt2}
input: raw.zarr/volumes/raw
output: prediction.zarr/affs
