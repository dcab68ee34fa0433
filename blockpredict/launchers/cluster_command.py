"""Runs a cluster's commands, with a timeout: they can hang when its controller is busy."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from blockpredict.errors import LauncherError
from blockpredict.launchers.environment import job_environment

TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Reply:
    """The exit code and output of a cluster command."""

    program: str
    exit_code: int
    stdout: str
    stderr: str

    def error(self, problem: str = "", advice: str = "") -> LauncherError:
        """Build an error that quotes the end of the command's output."""
        problem = problem or f"failed with exit code {self.exit_code}"
        return _error(f"`{self.program}` {problem}.", f"{self.stdout}\n{self.stderr}", advice)

    def check(self, harmless: re.Pattern[str]) -> None:
        """Raise if the command failed, unless every line of its stderr matches `harmless`."""
        errors = [line for line in self.stderr.splitlines() if line.strip()]
        if self.exit_code and not (errors and all(map(harmless.search, errors))):
            raise self.error()


def run_cluster_command(arguments: Sequence[str], stdin: str = "") -> Reply:
    """Run a command and return its reply.

    It raises only if there is no reply. The caller decides what an exit code means.
    """
    program = arguments[0]
    try:
        process = subprocess.run(
            arguments,
            input=os.fsencode(stdin),
            capture_output=True,
            env=job_environment(),
            timeout=TIMEOUT_SECONDS,
            start_new_session=True,  # a second Ctrl-C must not stop jobs from being cancelled
        )
    except subprocess.TimeoutExpired as error:
        raise _error(
            f"`{program}` did not finish within {TIMEOUT_SECONDS:g} s.",
            f"{_decode(error.stdout)}\n{_decode(error.stderr)}",
            "The cluster may be busy or down; try again once it answers.",
        ) from error
    except OSError as error:
        raise LauncherError(
            f"Can't run `{program}`: {error.strerror}.\n"
            "Start the run on a host that can submit jobs, or change `workers.launcher`."
        ) from error
    return Reply(program, process.returncode, _decode(process.stdout), _decode(process.stderr))


def _decode(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")


def _error(problem: str, output: str, advice: str) -> LauncherError:
    last_lines = [f"  {line}" for line in output.splitlines() if line.strip()][-8:]
    return LauncherError("\n".join([problem, *last_lines, advice]).strip())
