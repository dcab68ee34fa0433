# Two nets in a row: the second reads the raw data and the first one's shape descriptors.
workers: {launcher: slurm, count: 60, queue: gpu}
roi: {offset: [0, 512, 512], shape: [100, 2000, 2000], units: voxels}
steps:
  lsds:
    model: {file: lsd.pt2}
    input: raw.zarr/em
    output: {path: out.zarr/lsds, dtype: uint8}
  affs:
    model: {file: acrlsd.pt2}
    input: [raw.zarr/em, out.zarr/lsds]
    output: {path: out.zarr/affs, dtype: uint8}
