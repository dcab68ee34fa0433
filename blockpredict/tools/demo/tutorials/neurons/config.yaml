steps:
  boundaries:
    model: {factory: unet.py:UNet, weights: unet.safetensors, activation: sigmoid}
    input: {path: em.zarr/raw, normalize: {from: [0, 255], to: [0, 1]}}
    output: {path: out.zarr/boundaries, dtype: uint8}
  neurons:
    segment: {method: agglomerate, boundaries: true, threshold: 0.4, min_size: 500}
    input: out.zarr/boundaries
    output: {path: out.zarr/neurons, table: neurons.csv, meshes: meshes}
