#!/bin/bash
# A blockpredict worker. This script is the standard input of:
{{submit}}

# SLURM writes its own remarks on the job, such as a memory kill, to the same log.
exec >>{{log}} 2>&1
{{setup}}
# With exec, the worker is the batch shell that SLURM warns before the time limit.
exec {{worker}}
