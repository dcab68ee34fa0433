"""`worker`: joins a live run by hand."""

import sys

from blockpredict.cli.commands import config_command
from blockpredict.jobs.job import Jobs
from blockpredict.jobs.stored import Stored
from blockpredict.machine.process import set_up_for_tiles
from blockpredict.scheduler.joining import join


@config_command
def worker(jobs: Jobs) -> None:
    set_up_for_tiles()
    configs = [job.config for job in jobs.selected]

    def is_complete() -> bool:
        return all(Stored.read(config).looks_complete(config) for config in configs)

    sys.exit(join(jobs.session_folder, configs[0].workers.device, is_complete))
