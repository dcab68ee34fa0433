"""How a caller learns what a run is doing."""

from blockpredict.jobs.planner import Decision
from blockpredict.plans import Plan
from blockpredict.scheduler.job import JobRun
from blockpredict.scheduler.progress import Progress


class Observer:
    """Is told how a run goes. This base class shows nothing."""

    def planned(self, decision: Decision) -> None:
        """A job is about to start."""

    def progressed(self, progress: Progress) -> None:
        """Called a few times a second, with the totals of the jobs so far."""

    def noted(self, text: str) -> None:
        """Something happened that the user should know."""

    def ended(self, plan: Plan, progress: Progress) -> None:
        """A job that had started is complete, or has stopped."""

    def settled(self, run: JobRun) -> None:
        """A job is complete or has failed, whether or not it had to start."""
