# Every time point of an OME-Zarr image, each normalised by its own percentiles.
model: {file: nuclei.pt2, activation: sigmoid}
input: {path: embryo.ome.zarr, time: all, normalize: {percentiles: [1, 99.8]}}
output:
  path: nuclei.ome.zarr
  layout: ome
  levels: 3
  dtype: uint8
  channel_names: [foreground, boundary]
