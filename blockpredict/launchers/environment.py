"""The environment of cluster commands, which is also the one that their jobs inherit."""

import os
import re

_DROPPED = re.compile(
    r"""
    # These describe the job that the scheduler itself may be.
      SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT|ACCOUNT|ROOT|HOME|DIR)$).* | SLURMD_.* | PMIX?_.*
    | LSB_(JOB|DJOB_|BATCH_JID|MCPU_|AFFINITY_|BIND_|EXEC|EXIT_REQUEUE|GPU_ALLOC|RANK_|RES_).*
    | LSB_(HOSTS|QUEUE|PROJECT_NAME|OUTPUTFILE|ERRORFILE|OUTDIR|CHKFILENAME|INTERACTIVE|TRAPSIGS)
    | LSB_(MAX_NUM_PROCESSORS|EFFECTIVE_RSRCREQ|SUB_RES_REQ|SUB_HOST) | LS_(JOBPID|SUBCWD)
    | (CUDA|ROCR|HIP)_VISIBLE_DEVICES.* | GPU_DEVICE_ORDINAL | ZE_AFFINITY_MASK
    # These change what the commands print or match.
    | SQUEUE_.* | SCANCEL_.* | LSB_BJOBS_.* | BSUB_.*
    # These would make another kind of job. Defaults such as SBATCH_ACCOUNT stay.
    | SBATCH_(WAIT|ARRAY_INX|CLUSTERS|ERROR|GRES|.*GPU.*)
    """,
    re.VERBOSE,
)


def job_environment() -> dict[str, str]:
    """Return this process's environment, without the variables that would mislead a job."""
    inherited = {name: value for name, value in os.environ.items() if not _DROPPED.fullmatch(name)}
    return inherited | {"LSB_JOB_REPORT_MAIL": "N"}
