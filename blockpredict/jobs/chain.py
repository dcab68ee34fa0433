"""What a step of a chain must do for the steps that read it."""

from collections.abc import Container

from blockpredict.config import Config
from blockpredict.errors import RefusedError
from blockpredict.jobs.chain_mask import grown_mask
from blockpredict.jobs.chain_roi import grown_roi
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.whole_plans import WholePlans
from blockpredict.stages.exporter import check_formats


def config_of(jobs: Jobs, job: Job) -> Config:
    """Return a job's config, with the `roi` and `mask` from the top grown for its readers."""
    if not (job.shares_roi or job.shares_mask):
        return job.config
    if job.grown_config is None:
        plans = WholePlans(jobs)
        roi = grown_roi(job, plans) if job.shares_roi else job.config.roi
        grown = {"roi": roi, "mask": grown_mask(job, plans)}
        job.grown_config = job.config.model_copy(update=grown)
    return job.grown_config


def check_readers_of_time_lapse(jobs: Jobs, job: Job, selected: Container[Job]) -> None:
    """Refuse the first step of a time-lapse if a later one can't take its time points."""
    if not job.is_time_lapse or any(e.is_time_lapse and e in selected for e in job.earlier):
        return
    plans, later = WholePlans(jobs), list(job.readers)
    if later:
        plans.of(job)  # its own faults are not its readers'
    while later:
        if (reader := later.pop()) not in selected:
            continue
        try:
            check_formats(plans.of(reader))
        except RefusedError as error:
            raise RefusedError(
                f"It is not started, since {reader.name} would be refused after it: {error}"
            ) from error
        later += reader.readers
