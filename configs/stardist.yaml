# Nuclei in a slide or a stack of sections, by StarDist on tiles. stardist_nuclei.py is beside this file.
segment:
  method: custom
  factory: stardist_nuclei.py:nuclei
  args: {folder: models/my_nuclei}
  tile: [1024, 1024]       # two numbers: each section alone
  context: 64              # more than the largest nucleus
  stitch: 0.25
input: {path: dapi.ome.tif, normalize: {percentiles: [1, 99.8]}}
output: {path: nuclei.ome.tif, table: nuclei.csv}
workers: {launcher: slurm, count: 8, gpus: 1}
