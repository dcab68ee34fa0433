"""The resources that a SLURM job requests: the keys under `workers`, merged with `extra_args`."""

import re
from collections.abc import Sequence

from blockpredict.config.quantities import parse_memory
from blockpredict.errors import ConfigError
from blockpredict.launchers.base import AllocationSpec
from blockpredict.launchers.job_script import limit_in_minutes, warning_in_seconds

# Each of our requests, and the options of the same kind. sbatch refuses some such pairs, and
# adds others up. If the same option is repeated, the last one counts.
_REPLACED_BY = {
    "--cpus-per-task": r"-c.*|--cpus-per-.*|--tres-per-task=(.*,)?cpu[=:].*",
    "--gres": r"-G.*|--gpus.*|--gres=none|--(gres|tres-per-task)=(.*[,/:])?(gpu|shard|mps)\b.*",
    "--mem": r"--mem(=|-per-).*",
    "--time": r"-t.*|--time=.*",
    "--partition": r"-p.*|--partition=.*",
    "--account": r"-A.*|--account=.*",
}


def requests(spec: AllocationSpec) -> list[list[str]]:
    """Return sbatch's arguments for a job's resources, in groups for display."""
    workers, theirs = spec.workers, _with_values(spec.workers.extra_args)

    def ours(option: str, value: object) -> list[str]:
        replaced = any(re.fullmatch(_REPLACED_BY[option], argument) for argument in theirs)
        return [f"{option}={value}"] if value and not replaced else []

    gpus = ours("--gres", spec.gpus and f"gpu:{spec.gpus}")
    # Only the last --gres counts, so one for scratch space would take the GPUs away.
    other_gres = [argument for argument in theirs if argument.startswith("--gres=")]
    joined_gres = [f"{other_gres[-1]},gpu:{spec.gpus}"] if gpus and other_gres else []
    time = ours("--time", workers.time and limit_in_minutes(workers.time))
    if time and workers.time:
        time.append(f"--signal=B:USR2@{warning_in_seconds(workers.time)}")
    groups = [
        [
            "--nodes=1",
            "--ntasks=1",
            *ours("--cpus-per-task", workers.cpus),
            *([] if joined_gres else gpus),
            *ours("--mem", workers.memory and f"{parse_memory(workers.memory)}M"),
        ],
        time,
        ours("--partition", workers.queue),
        ours("--account", workers.account),
        list(workers.extra_args),
        joined_gres,
    ]
    return [group for group in groups if group]


def check_extra_args(extra_args: Sequence[str]) -> None:
    """Refuse the options that would keep a run from finding its jobs."""
    for argument in extra_args:
        if re.match(r"-J|--job", argument):
            raise ConfigError(
                f"`workers.extra_args` has `{argument}`, but a run finds its jobs by the name "
                "that it gives them. Remove it; `--comment` can hold your own label."
            )
        if re.match(r"-M|--clusters?(=|$)", argument):
            raise ConfigError(
                f"`workers.extra_args` has `{argument}`, which sends jobs where `squeue` would "
                "not look. Remove it, and name the cluster in the variable SLURM_CLUSTERS."
            )


def _with_values(arguments: Sequence[str]) -> list[str]:
    """Join each option to its value, so that `--mem 4G` reads as `--mem=4G`."""
    options: list[str] = []
    for argument in arguments:
        if options and not argument.startswith("-"):
            options[-1] += f"={argument}"
        else:
            options.append(argument)
    return options
