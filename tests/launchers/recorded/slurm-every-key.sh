#!/bin/bash
# A blockpredict worker. This script is the standard input of:
#   sbatch --parsable --export=ALL --no-requeue \
#     --nodes=1 --ntasks=1 --cpus-per-task=8 --gres=gpu:2 --mem=32768M \
#     --time=240 --signal=B:USR2@300 \
#     --partition=gpu \
#     '--account=my lab' \
#     '--constraint=h100|a100' \
#     --open-mode=append '--output=/data/my run/logs/job-0.log' \
#     --job-name=blockpredict-1a2b

# SLURM writes its own remarks on the job, such as a memory kill, to the same log.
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

# With exec, the worker is the batch shell that SLURM warns before the time limit.
exec apptainer exec --nv 'my env.sif' /env/bin/python -m blockpredict.workers '/data/my run' job-0
