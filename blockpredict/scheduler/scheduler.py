"""A run: decide, lock, prepare the outputs, have the blocks done, and leave nothing behind."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from blockpredict.config import Config
from blockpredict.engine.sources import Sources
from blockpredict.errors import BusyError, IncompleteError, LauncherError, StopRunError, describe
from blockpredict.launchers import check_launcher, job_spec, make_launcher
from blockpredict.launchers.local import LocalLauncher
from blockpredict.machine.devices import check_device
from blockpredict.outputs.lifecycle import clear_output, create_output, set_complete
from blockpredict.planning.planner import Decision, Planner
from blockpredict.planning.stored import Stored
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.folder import RunFolder, Session, new_session_name, write_record
from blockpredict.runfolder.heartbeat import Heartbeat
from blockpredict.runfolder.locks import holding_locks, refuse_if_locked
from blockpredict.runfolder.mask_record import MaskRecord
from blockpredict.scheduler.cancelling import end_leftover_jobs
from blockpredict.scheduler.fleet import Fleet, end_jobs
from blockpredict.scheduler.interrupts import DeferredSignals
from blockpredict.scheduler.ledger import Ledger
from blockpredict.scheduler.progress import Meter, Progress
from blockpredict.scheduler.restoring import restore
from blockpredict.scheduler.rounds import Supervisor
from blockpredict.stages.marks import Marks

_REPORT_SECONDS = 0.25
_MOST_FAILURES_SHOWN = 10


class Observer:
    """Is told how a run goes. This one keeps quiet."""

    def planned(self, decision: Decision) -> None: ...

    def progressed(self, progress: Progress) -> None: ...

    def noted(self, text: str) -> None: ...

    def ended(self, plan: Plan, progress: Progress) -> None: ...


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    progress: Progress


class Scheduler:
    """One call of `run`. With `serial`, the blocks are done in this process."""

    def __init__(self, config: Config, sources: Sources, observer: Observer, serial: bool) -> None:
        self._config, self._sources, self._observer, self._serial = (
            config,
            sources,
            observer,
            serial,
        )
        self._folder = RunFolder(config.run_folder)
        self._spec = job_spec(new_session_name(), config.workers, self._folder.path)
        self._launcher = None if serial else make_launcher(self._spec)
        self._signals = DeferredSignals()

    def run(self, overwrite: bool) -> Outcome:
        """Returns only if every block is stored."""
        config = self._config
        refuse_if_locked(config)
        if self._launcher:
            check_launcher(config.workers)
        with self._workers_standing_by(overwrite):
            planner = Planner(config, self._sources, self._observer.noted, thorough=True)
            decision = planner.decide(overwrite)
            if self._serial or config.workers.launcher == "local":
                check_device(config.workers.device)
            if not self._serial:
                self._sources.release_model()
            with holding_locks(config):
                if Stored.read(config) != decision.stored:
                    raise BusyError("Another process has just changed the output. Try again.")
                self._observer.planned(decision)
                end_leftover_jobs(self._folder)
                try:
                    self._prepare(decision)
                    return self._complete(decision.plan)
                except OSError as error:
                    raise _storage_fault(error) from error

    @contextlib.contextmanager
    def _workers_standing_by(self, overwrite: bool) -> Iterator[None]:
        launcher = self._launcher
        if not isinstance(launcher, LocalLauncher):
            yield
            return
        plan = Stored.read(self._config).intact_plan(self._config)
        try:
            if overwrite or not (plan and Marks(self._folder, plan).is_complete()):
                launcher.stand_by()
            yield
        finally:
            launcher.dismiss_standby()

    def _prepare(self, decision: Decision) -> None:
        """Create the outputs and the run folder. The order lets a run resume after any kill."""
        plan, marks = decision.plan, Marks(self._folder, decision.plan)
        try:
            if decision.mask_digests is not None:
                MaskRecord(self._folder, plan).start(decision.mask_digests)
            if decision.resumes:
                restore(decision, self._folder, self._observer.noted)
                if not marks.is_complete():
                    self._folder.write_plan(plan)
                return
            for path in decision.to_clear:
                clear_output(path)
            self._folder.progress_file.unlink(missing_ok=True)
            marks.start(decision.masked)
            self._folder.write_plan(plan)
            for output in plan.outputs:
                create_output(plan, output)
        except ValueError as error:  # tensorstore's, whatever the cause
            raise _storage_fault(error) from error

    def _complete(self, plan: Plan) -> Outcome:
        marks = Marks(self._folder, plan)
        ledger = Ledger(plan, marks)
        meter = Meter(plan, marks, ledger)
        try:
            if not marks.is_complete():
                with contextlib.nullcontext() if self._serial else self._signals:
                    self._session(plan, ledger, meter)
        finally:
            progress = meter.read({}).model_copy(update={"workers": ()})
            self._tell(ledger)
            self._observer.ended(plan, progress)
        if progress.left:
            raise IncompleteError(_explain(progress, self._folder))
        try:
            for output in plan.outputs:
                set_complete(output, True)
        except ValueError as error:
            raise _storage_fault(error) from error
        return Outcome(plan, progress)

    def _session(self, plan: Plan, ledger: Ledger, meter: Meter) -> None:
        folder, name, launcher = self._folder, self._spec.name, self._launcher
        folder.forget_all_but(plan, name)
        folder.cancel_file.unlink(missing_ok=True)
        folder.journals(name).mkdir(parents=True)
        folder.logs.mkdir(exist_ok=True)
        kind = "serial" if self._serial else plan.config.workers.launcher
        session = Session.of_this_process(name, kind)
        fleet = Fleet(self._config, self._spec, launcher, ledger) if launcher else None
        with Heartbeat(folder, session) as heartbeat:
            tick = self._ticker(ledger, meter, heartbeat, fleet)
            try:
                if self._serial:
                    from blockpredict.scheduler.serial import (
                        SerialRun,  # torch takes seconds to import
                    )

                    SerialRun(plan, folder, ledger, tick).run(self._sources, session.host)
                else:
                    Supervisor(plan, folder, name, ledger, fleet, heartbeat, tick).run()
            finally:
                heartbeat.jobs_are_left = not self._end_jobs(fleet, ledger)
                self._record_end(meter)

    def _ticker(
        self, ledger: Ledger, meter: Meter, heartbeat: Heartbeat, fleet: Fleet | None
    ) -> Callable[[], int]:
        """Reports progress, raises if the run must end, and gives the blocks still to try."""
        report_at, left = 0.0, 0

        def tick() -> int:
            nonlocal report_at, left
            self._signals.check()
            heartbeat.check()
            self._tell(ledger)
            if (now := time.monotonic()) >= report_at:
                if self._folder.cancel_file.exists():
                    raise IncompleteError("The run was cancelled. The same command resumes it.")
                progress = meter.read(fleet.pending if fleet else {})
                write_record(self._folder.progress_file, progress)
                self._observer.progressed(progress)
                left = progress.left - len(progress.failures)
                report_at = now + max(_REPORT_SECONDS, 20 * (time.monotonic() - now))
            return left

        return tick

    def _end_jobs(self, fleet: Fleet | None, ledger: Ledger) -> bool:
        try:
            if self._launcher and fleet:
                end_jobs(self._launcher, fleet.job_ids())
        except LauncherError as error:
            ledger.notes.append(f"Jobs may be left; run `blockpredict cancel` later. {error}")
            return False
        return True

    def _record_end(self, meter: Meter) -> None:
        with contextlib.suppress(OSError):  # it must not hide why the run has ended
            write_record(self._folder.progress_file, meter.read({}))

    def _tell(self, ledger: Ledger) -> None:
        while ledger.notes:
            self._observer.noted(ledger.notes.pop(0))


def _storage_fault(error: Exception) -> StopRunError:
    return StopRunError(
        f"Can't write the output or the run folder: {describe(error)}\n"
        "Free some space or mend the permissions. The same command then resumes the run."
    )


def _explain(progress: Progress, folder: RunFolder) -> str:
    failures = progress.failures
    lines = [f"{len(failures)} block(s) failed, and {progress.left} are left to do:"]
    lines += [f"  {failure.block}: {failure.cause}" for failure in failures[:_MOST_FAILURES_SHOWN]]
    if len(failures) > _MOST_FAILURES_SHOWN:
        lines.append("  and more, which `blockpredict status --json` lists")
    return "\n".join([*lines, f"The same command does only these. Logs are in {folder.logs}"])
