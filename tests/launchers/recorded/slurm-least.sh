#!/bin/bash
# A blockpredict worker. This script is the standard input of:
#   sbatch --parsable --export=ALL --no-requeue \
#     --nodes=1 --ntasks=1 --cpus-per-task=4 \
#     --open-mode=append '--output=/data/my run/logs/job-0.log' \
#     --job-name=blockpredict-1a2b

# SLURM writes its own remarks on the job, such as a memory kill, to the same log.
exec >>'/data/my run/logs/job-0.log' 2>&1

# With exec, the worker is the batch shell that SLURM warns before the time limit.
exec /env/bin/python -m blockpredict.workers '/data/my run' job-0
