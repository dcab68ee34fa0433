#!/bin/bash
# A blockpredict worker. This script is the standard input of:
#   bsub -J blockpredict-1a2b -rn \
#     -o /dev/null \
#     -n 4 \
#     -R 'span[hosts=1]'

# bsub's -o would expand a %J in the path, and hold the output back until the job ends.
exec >>'/data/my run/logs/job-0.log' 2>&1

# With exec, LSF's signals reach the worker, and its exit code is the job's.
exec /env/bin/python -m blockpredict.workers '/data/my run' job-0
