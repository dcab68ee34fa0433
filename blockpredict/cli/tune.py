"""`tune`: prints a task's report as its trials end."""

import contextlib

from blockpredict.cli.job_table import say_job
from blockpredict.cli.terminal import say, say_aside, say_rows
from blockpredict.errors import RefusedError
from blockpredict.jobs.chain import config_of
from blockpredict.jobs.combinations import STEP
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.masking import masked_blocks
from blockpredict.jobs.stored import Stored
from blockpredict.tasks.task import task_named


def show_tunings(jobs: Jobs, with_compile: bool) -> None:
    """Tune the first job of each step, since its jobs mostly differ in weights and volumes."""
    firsts: dict[str | None, Job] = {}
    for job in jobs.selected:
        if task_named(job.config.task).can_tune:
            firsts.setdefault(job.values.get(STEP), job)
    if not firsts:
        raise RefusedError("`tune` times a model, and this job has none. Use `plan` or `preview`.")
    for job in firsts.values():
        say_job(job, [])
        if not all(Stored.read(each.config).is_finished for each in job.earlier):
            say("Its input is not written yet. Run the steps before it, and tune again.")
            continue
        with contextlib.closing(jobs.sources(job, config_of(jobs, job))) as sources:
            drafts = Drafts(sources, say_aside)
            plan = drafts.for_new_run(without_workers=True)
            outside = masked_blocks(plan, sources)
            for label, text in drafts.task.tune(plan, sources, outside, with_compile):
                if label:
                    say_rows([(label, text)])
                else:
                    say(text)
