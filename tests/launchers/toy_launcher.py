"""A launcher for a cluster of one host, which runs each script at once."""

import shlex
import subprocess

from blockpredict.launchers.base import AllocationStatus, Launcher, cause_of_exit


class ToyLauncher(Launcher):
    programs = ("sh",)

    def __init__(self, spec):
        super().__init__(spec)
        self._processes = {}

    def script(self, label):
        return f"echo toy {label}; exec {shlex.join([*self._spec.command, label])}"

    def submit(self, label, slot):
        with self._spec.log_of(label).open("ab") as log:
            self._processes[label] = subprocess.Popen(
                ["sh", "-c", self.script(label)], stdout=log, stderr=log
            )
        return label

    def poll(self, ids):
        return {label: _status(self._processes[label].poll()) for label in ids}

    def cancel(self, ids):
        for label in ids:
            self._processes[label].kill()
            self._processes[label].wait()

    def find(self):
        return [label for label, process in self._processes.items() if process.poll() is None]


def _status(code):
    if code is None:
        return AllocationStatus("running")
    return AllocationStatus("ended", "the toy has stopped", cause_of_exit(code))
