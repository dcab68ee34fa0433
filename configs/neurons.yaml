# From raw voxels to neurons and a table of them. The second step needs the `segment` extra.
workers: {launcher: slurm, count: 60, queue: gpu}
steps:
  affs:
    model:
      file: unet.pt2
      neighborhood: [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]   # as in training
    input: {path: raw.zarr/em, replace_sections: {24: 23}}  # section 24 is ruined
    output: {path: out.zarr/affs, dtype: uint8}
  neurons:
    segment: {method: agglomerate, threshold: 0.4, min_size: 100}
    input: out.zarr/affs
    output: {path: out.zarr/neurons, table: neurons.csv, layout: ome, levels: 5}
    workers: {queue: cpu, count: 10, memory: 128GB}        # `plan` says what the merge needs
