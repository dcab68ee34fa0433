# A 2D model, applied to each section of a folder of TIFF files.
model:
  factory: unet2d.py:UNet
  weights: membranes.pt
  activation: softmax
input:
  path: sections/raw_*.tif        # in natural order: 2 comes before 10
  voxel_size: [50, 4.6, 4.6]      # z, y, x; these files don't store it
  units: nm
  normalize: zscore               # of the whole stack, not of each section
  pad: reflect
output:
  - path: prediction.zarr/membrane
    channels: [1]
    dtype: uint8
  - path: prediction.zarr/classes
    argmax: true                  # the likeliest class, with no channel axis
