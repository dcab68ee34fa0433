"""`cancel`: stops every session that has these jobs."""

from blockpredict.cli.commands import config_command
from blockpredict.cli.terminal import say
from blockpredict.jobs.job import Jobs
from blockpredict.scheduler.cancelling import cancel_run


@config_command
def cancel(jobs: Jobs) -> None:
    for folder in jobs.session_folders():
        say(cancel_run(folder))
