#!/bin/bash
# A blockpredict worker. This script is the standard input of:
#   bsub -J blockpredict-1a2b -rn \
#     -o /dev/null \
#     -n 8 \
#     -R 'span[hosts=1]' \
#     -gpu num=2:j_exclusive=yes \
#     -R 'rusage[mem=32768MB]' \
#     -M 32768MB \
#     -W 240 \
#     -wa USR2 \
#     -wt 5 \
#     -q gpu \
#     -P 'my lab' \
#     -R 'select[h100]'

# bsub's -o would expand a %J in the path, and hold the output back until the job ends.
exec >>'/data/my run/logs/job-0.log' 2>&1

# Unlike `set -e`, this lets commands fail inside functions and sourced files, as conda's do.
end_if_setup_failed() {
    [[ ${FUNCNAME[1]:-main} == main ]] || return 0
    echo "workers.setup failed with exit code $1: $blockpredict_setup"
    echo "Correct that line, or end it with '|| true' if it may fail."
    exit "$1"
}
trap 'end_if_setup_failed $?' ERR
blockpredict_setup='module load cuda'; eval "$blockpredict_setup"
blockpredict_setup='export SCRATCH="$HOME/scratch"'; eval "$blockpredict_setup"
trap - ERR

# With exec, LSF's signals reach the worker, and its exit code is the job's.
exec apptainer exec --nv 'my env.sif' /env/bin/python -m blockpredict.workers '/data/my run' job-0
