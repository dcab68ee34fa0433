# Copy this file to predict on your own data, then: blockpredict run config.yaml
# Paths start at this file's folder. Context, tiles and blocks are worked out for you.
model:
  factory: unet.py:UNet       # a class or function that gives a torch module
  weights: unet.safetensors   # or a checkpoint from torch.save
  activation: sigmoid         # this net returns logits
input:
  path: cells.zarr/raw
  normalize: {from: [0, 255], to: [0, 1]}   # must be as in training
output:
  path: prediction.zarr/boundaries
  dtype: uint8                # probabilities 0..1 are stored as 0..255
