#!/bin/bash
# A blockpredict worker. This script is the standard input of:
{{submit}}

# bsub's -o would expand a %J in the path, and hold the output back until the job ends.
exec >>{{log}} 2>&1
{{setup}}
# With exec, LSF's signals reach the worker, and its exit code is the job's.
exec {{worker}}
