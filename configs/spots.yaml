# Spots as a table alone, with the brightness of each and the cell that holds it.
segment: {method: peaks, threshold: 0.6, distance: [2, 3, 3]}
input: out.zarr/spot_probability
output:
  table: {path: spots.csv, intensity: {raw: fish.ome.tif}, within: {cell: cells.ome.tif}}
