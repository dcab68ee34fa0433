"""The command line, and all terminal output."""

import os
import signal
import sys
import threading

from blockpredict.cli.commands import cli
from blockpredict.errors import BlockpredictError
from blockpredict.machine.process import collect_garbage_seldom, end_child_processes
from blockpredict.scheduler.interrupts import SIGNALS, Interrupted


def main() -> None:
    """Run the command line and exit. Each command imports what it needs, so `--help` is fast."""
    for number in SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _interrupt)
    sys.unraisablehook = _signal_again
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    collect_garbage_seldom()
    code = invoke(sys.argv[1:])
    end_child_processes()
    try:
        sys.stdout.flush()
    finally:
        # Everything is stored by now, and tearing torch down takes most of a second.
        if not (sys.gettrace() or sys.getprofile()):
            os._exit(code)
    sys.exit(code)


def invoke(arguments: list[str]) -> int:
    """Run one command in this process, and return its exit code."""
    try:
        cli.main(arguments, prog_name="blockpredict")
    except SystemExit as end:
        return int(end.code or 0)
    except BlockpredictError as error:
        from blockpredict.cli.terminal import printable

        print(printable(f"Error: {error}"), file=sys.stderr)
        return error.exit_code
    except Interrupted as interruption:
        if interruption.number != signal.SIGHUP:
            print(f"Interrupted by {interruption}. Finished blocks are kept.", file=sys.stderr)
        return 128 + interruption.number
    return 0


def _interrupt(number: int, _: object) -> None:
    raise Interrupted(number)


def _signal_again(lost: "sys.UnraisableHookArgs") -> None:
    """Repeat a signal that came during a finaliser, as in any import. Python drops its error."""
    if isinstance(lost.exc_value, Interrupted):
        threading.Timer(0.01, os.kill, (os.getpid(), lost.exc_value.number)).start()
    else:
        sys.__unraisablehook__(lost)
