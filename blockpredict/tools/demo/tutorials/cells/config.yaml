steps:
  flows:
    model: {file: cellpose.pth}
    input: {path: culture.ome.tif, channels: [0, 1]}   # cytoplasm, then nuclei
    output: out.zarr/flows
  cells:
    segment: {method: flows}
    input: out.zarr/flows
    output:
      path: cells.ome.tif
      table:
        path: cells.csv
        intensity: {marker: {path: culture.ome.tif, channels: [2]}}
