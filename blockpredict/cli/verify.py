"""`verify`: the checks, and what they found."""

from collections.abc import Iterable

import rich.progress

from blockpredict.cli.job_table import say_job
from blockpredict.cli.terminal import console, say, say_aside, say_rows
from blockpredict.errors import BlockpredictError
from blockpredict.jobs.effort import CHECKING
from blockpredict.jobs.job import Jobs
from blockpredict.jobs.outlook import ChangesOfJobs
from blockpredict.tools.verify import Checks, Finding, Verdict, verify_job


def show_verdicts(jobs: Jobs, every_block: bool, repair: bool, sample: int) -> bool:
    """Verify each job, and return whether all are whole. Of many, show only the others."""
    search, whole = ChangesOfJobs(jobs, CHECKING, say_aside), 0
    for job in jobs.selected:
        try:
            verdict = verify_job(jobs, job, search, Checks(sample, every_block, repair, _track))
        except BlockpredictError as error:
            if not jobs.is_many:
                raise
            verdict = Verdict(False, str(error))
        whole += verdict.is_whole
        remarks = [row for row in verdict.rows if row[0] != "Checked"]
        if not jobs.is_many:
            say_rows(verdict.rows)
            say(verdict.text)
        elif remarks or not verdict.is_whole:
            say_job(job, remarks + [("Failed", verdict.text)] * (not verdict.is_whole))
    if jobs.is_many:
        say(f"{whole:,} of {len(jobs.selected):,} job(s) are complete, with no damage found.")
    return whole == len(jobs.selected)


def _track(findings: Iterable[Finding], total: int) -> Iterable[Finding]:
    shown = console()
    return rich.progress.track(
        findings, "Verifying", total, console=shown, transient=True, disable=not shown.is_terminal
    )
