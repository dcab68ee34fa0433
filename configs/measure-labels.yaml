# A table of what another program segmented. The ids are kept, and no voxel is copied.
segment: {method: labels}
input: masks.tif
output:
  table: {path: cells.csv, intensity: {raw: embryo.ome.tif}}
