"""A cluster job's script, and the time limit that goes with it."""

import math
import re
import shlex
from collections.abc import Sequence
from importlib.resources import files

from blockpredict.config.quantities import parse_duration
from blockpredict.launchers.base import AllocationSpec

LONGEST_WARNING_SECONDS = 300


def render_script(
    template: str, spec: AllocationSpec, label: str, submit_command: Sequence[Sequence[str]]
) -> str:
    """Fill in a template of `blockpredict.workers`, showing one group of arguments per line.

    Requests are arguments, not directives: directives have quoting rules of their own, and
    environment variables override them.
    """
    submit = " \\\n  ".join(shlex.join(group) for group in submit_command)
    return _fill(
        template,
        submit="\n".join(f"#   {line}" for line in submit.split("\n")),
        log=shlex.quote(str(spec.log_of(label).absolute())),
        setup=_render_setup(spec.workers.setup),
        worker=shlex.join([*spec.workers.prefix, *spec.command, label]),
    )


def limit_in_minutes(time: str) -> int:
    """Round a time limit up to minutes, which both clusters use. To SLURM, 0 means no limit."""
    return math.ceil(parse_duration(time) / 60)


def warning_in_seconds(time: str) -> int:
    """Return how long before its limit a job is told to stop. A short job keeps 90% of its time."""
    return min(limit_in_minutes(time) * 60 // 10, LONGEST_WARNING_SECONDS)


def _render_setup(setup: Sequence[str]) -> str:
    # Through eval, `a && b` fails when a does, and a stray quote can't swallow the next line.
    lines = [
        f'blockpredict_setup={shlex.quote(line)}; eval "$blockpredict_setup"' for line in setup
    ]
    return _fill("setup.sh", lines="\n".join(lines)) if lines else ""


def _fill(template: str, **values: str) -> str:
    text = files("blockpredict.workers").joinpath(template).read_text(encoding="utf-8")
    # One pass, so that braces in a value are left alone.
    return re.sub(r"\{\{(\w+)\}\}", lambda field: values[field[1]], text)
