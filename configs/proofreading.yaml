# Neurons from affinities, with meshes, in a bucket for neuroglancer. Extras: `segment`, `meshes`.
segment: {method: agglomerate, threshold: 0.4, min_size: 100}
input: out.zarr/affs
output:
  path: precomputed://gs://my-bucket/neurons
  levels: 5
  shard: true
  meshes: true          # it can be added once the labels are complete
run_dir: runs/neurons
workers: {launcher: slurm, count: 40, queue: cpu, memory: 16GB}
