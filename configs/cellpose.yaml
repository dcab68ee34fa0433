# Cells in each time point of a two-channel stack, by Cellpose 3. It needs the extras
# `cellpose` and `segment`.
steps:
  flows:
    model:
      file: ~/.cellpose/models/cyto3
      diameter: 17          # of a usual cell, in the input's pixels
      planes: [yx, zx, zy]  # 3D flows; left out, each section is an image
    input: {path: embryo.czi, channels: [1, 0], time: all}  # cytoplasm, then nuclei
    output: out.zarr/flows
  cells:
    segment: {method: flows}
    input: {path: out.zarr/flows, time: all}
    output: {path: cells.ome.tif, table: cells.csv}
