# Mitochondria in a part of a FIB-SEM volume in N5, on an LSF cluster, inside a container.
model:
  file: mitochondria.pt2
  activation: sigmoid             # this net returns logits
input:
  path: /data/cell.n5/em/fibsem-uint8/s1
output:
  path: /scratch/cell.zarr/mitochondria
  dtype: uint8
roi:                              # z, y, x, in the input's units
  offset: [7998, -2, 15998]       # must be on voxel corners; else `plan` names the nearest
  shape: [16000, 4000, 16000]
  units: world
workers:
  launcher: lsf
  count: 8
  cpus: 5
  memory: 40GB
  time: "4:00:00"
  queue: gpu_a100
  account: my-project
  prefix: [apptainer, exec, --nv, /containers/blockpredict.sif]
