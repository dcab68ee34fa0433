# Affinities and local shape descriptors of a large EM volume, from one pass, on 16 GPUs.
# Start `blockpredict run` where it can keep running: in tmux, or as a small cluster job.
model:
  factory: mtlsd.py:MtlsdUNet     # returns (lsds, affinities)
  args: {fmaps: 12}
  weights: model_checkpoint_400000   # a copy that training does not rewrite
  precision: bfloat16             # `blockpredict tune` measures its speed and its error
input:
  path: /data/brain.zarr/volumes/raw/s0
  normalize: {from: [0, 255], to: [-1, 1]}   # as in training
output:
  - path: /scratch/brain-prediction.zarr/affs
    select: 1
    dtype: uint8                  # 0..1 is stored as 0..255
    shard: true                   # one file for each block; it needs zarr 3 to read
  - path: /scratch/brain-prediction.zarr/lsds
    select: 0
    dtype: uint8
    shard: true
mask: /data/brain.zarr/volumes/tissue_mask/s5   # coarse is enough; resin is skipped
workers:
  launcher: slurm
  count: 16                       # cluster jobs; the keys below are for each one
  gpus: 1
  cpus: 8
  memory: 48GB
  time: 4h                        # a job that reaches its limit is replaced
  queue: gpu
  account: my-lab
  setup:
    - module load cuda
  extra_args: [--constraint=h100]
run_dir: runs/affinities          # done marks and logs; every node must see it
