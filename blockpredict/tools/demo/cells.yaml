# From raw voxels to a table of cells, and then how well they match the true ones:
#   blockpredict run cells.yaml
#   blockpredict score cells.yaml --truth cells.zarr/cells
steps:
  boundaries:                 # the job of config.yaml
    model: {factory: unet.py:UNet, weights: unet.safetensors, activation: sigmoid}
    input: {path: cells.zarr/raw, normalize: {from: [0, 255], to: [0, 1]}}
    output: {path: prediction.zarr/boundaries, dtype: uint8}
  cells:
    segment: {method: agglomerate, boundaries: true, threshold: 0.4, min_size: 100}
    input: prediction.zarr/boundaries
    output: {path: prediction.zarr/cells, table: cells.csv}
