# Nuclei in one channel and time point of a light-sheet OME-Zarr image.
# The result is an OME-Zarr pyramid that overlays the input in a viewer.
model:
  file: nuclei.onnx
  activation: sigmoid
input:
  path: embryo.ome.zarr           # its finest level is read
  channels: [1]
  time: 40
  normalize: {percentiles: [1, 99.8]}
mask:
  path: embryo-outline.tif        # drawn on a small copy of the image
  voxel_size: [4, 3.2, 3.2]
  units: um
output:
  path: nuclei.ome.zarr
  dtype: uint8
  layout: ome
  levels: 5
  zarr_format: 3                  # OME-Zarr 0.5; format 2 gives 0.4
