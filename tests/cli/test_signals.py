"""Signals to the command line."""

import signal
import subprocess
import sys

COMMAND = """
import signal, time
from blockpredict.cli import cli, main

class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

@cli.command()
def wait():
    Finalised()
    for _ in range(600):
        time.sleep(0.05)

main()
"""


def test_a_signal_during_a_finaliser_is_not_lost():
    done = subprocess.run([sys.executable, "-c", COMMAND, "wait"], capture_output=True, text=True)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
