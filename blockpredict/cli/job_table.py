"""Showing many jobs in a few lines."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from blockpredict.cli.terminal import fitted, say_rows, say_table
from blockpredict.jobs.combinations import STEP
from blockpredict.jobs.job import Job

Item = TypeVar("Item")
_MOST_ROWS = 20  # with more jobs, a row is a step
MOST_REMARKS = 8


def say_job_table(
    header: Sequence[str],
    items: Sequence[tuple[Job, Item]],
    cells: Callable[[Sequence[Item]], list[str]],
    unsummed: int = 0,
) -> None:
    """Print a row for each job or step, and a total that leaves the first columns empty."""
    rows = [[job.name, *cells([item])] for job, item in items[: _MOST_ROWS + 1]]
    if len(items) > _MOST_ROWS:
        steps: dict[str, list[Item]] = {}
        for job, item in items:
            steps.setdefault(job.values.get(STEP, "all"), []).append(item)
        rows = [[f"{step} ({len(group):,} jobs)", *cells(group)] for step, group in steps.items()]
    total = [""] * unsummed + cells([item for _, item in items])[unsummed:]
    say_table([["Job", *header], *rows], [f"{len(items):,} job(s)", *total])


def say_remarks(label: str, remarks: Iterable[tuple[Job, str]]) -> None:
    """Print each distinct text once, with the first job that has it."""
    jobs: dict[str, list[Job]] = {}
    for job, text in remarks:
        jobs.setdefault(text, []).append(job)
    for text, (first, *others) in list(jobs.items())[:MOST_REMARKS]:
        more = f" and {len(others):,} more" if others else ""
        say_rows(fitted([(label, f"{first.name}{more}: {text}")]))
    if len(jobs) > MOST_REMARKS:
        say_rows([(label, f"and {len(jobs) - MOST_REMARKS:,} more, which --json lists")])


def say_job(job: Job, rows: Iterable[tuple[str, str]]) -> None:
    """Print one job in full, under its name if it has one."""
    say_rows([("Job", job.name)] if job.name else [])
    say_rows(fitted(rows))
