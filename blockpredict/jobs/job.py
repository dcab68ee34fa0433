"""The jobs of a config: one, or many with `for_each`, `steps` or a plate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blockpredict.config import Config
from blockpredict.errors import BlockpredictError, IncompleteError, RefusedError
from blockpredict.jobs.combinations import Values
from blockpredict.jobs.plates import Plate
from blockpredict.jobs.sparing import NO_READS, Reads
from blockpredict.runfolder.folder import RunFolder
from blockpredict.storage.locations import plain_location
from blockpredict.tasks.task import sources_of
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.stored import StoredArray

_MOST_NAMED = 10


@dataclass(eq=False)
class Job:
    """A task, its inputs and its outputs."""

    values: Values  # of the names that it uses, and its step
    config: Config  # with the ROI and mask as they are written: `chain.config_of` grows them
    shares_roi: bool = False  # its `roi` is the one at the top of a chain
    shares_mask: bool = False  # and its `mask`
    grown_config: Config | None = None  # with those two for this step, once they are worked out
    first_step: Config | None = None  # the job in whose first input the top ROI is counted
    combinations: list[Values] = field(default_factory=list)  # several can share an early step
    earlier: list["Job"] = field(default_factory=list)  # the jobs whose outputs it reads
    only_measures: list["Job"] = field(default_factory=list)  # those that change no voxel of it
    readers: list["Job"] = field(default_factory=list)
    live_sources: Sources | None = None  # the Python API's arrays and module

    @property
    def name(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.values.items())

    @property
    def is_time_lapse(self) -> bool:
        """Whether its outputs have a time axis."""
        return any(isinstance(setting.time, str | tuple) for setting in self.config.input)

    def read_paths(self) -> list[str]:
        """The paths of all volumes that it reads."""
        return [plain_location(path) for volume in self.config.volumes for path in volume.paths]


@dataclass(frozen=True)
class Jobs:
    """The jobs that `--only` has left, each after those that it reads."""

    selected: list[Job]
    session_folder: Path  # for the logs and journals of a run. One job's is its run folder.
    # False for a config of one job. That differs only in the shape of what is returned or printed,
    # and in that `--overwrite` replaces it though it is finished and unchanged.
    is_many: bool = False
    is_narrowed: bool = False  # by `--only`
    plates: Mapping[str, Plate] = field(default_factory=dict)  # what each plate is made from
    reads: Reads = NO_READS  # of all jobs, whatever `--only` has left
    kept: dict[str, Any] = field(default_factory=dict)  # see `Sources`

    @classmethod
    def of_one(cls, config: Config, live_sources: Sources | None = None) -> "Jobs":
        return cls([Job({}, config, live_sources=live_sources)], config.run_folder)

    def sources(
        self, job: Job, config: Config, expected: Mapping[str, StoredArray] = {}
    ) -> Sources:
        """Return the sources of a job, given its config with the ROI to cover."""
        return job.live_sources or sources_of(config, self.kept, expected)

    def session_folders(self) -> list[Path]:
        """Return the folders of the sessions that may have these jobs, live or killed."""
        if self.is_many and not self.is_narrowed:
            found = [file.parent for file in self.session_folder.parent.glob("*/session.json")]
        else:
            folders = (RunFolder(job.config.run_folder) for job in self.selected)
            found = [
                folder.session_folder().path for folder in folders if folder.session_file.exists()
            ]
        return list(dict.fromkeys(found)) or [self.session_folder]

    def raise_for_failures(self, errors: Sequence[tuple[Job, BlockpredictError | None]]) -> None:
        """Name the jobs that failed. It is a refusal if none of the jobs could start."""
        failed = [(job, error) for job, error in errors if error]
        if not failed:
            return
        if not self.is_many:
            raise failed[0][1]
        lines = [f"{len(failed):,} of {len(errors):,} job(s) failed or were refused:"]
        for job, error in failed[:_MOST_NAMED]:
            lines.append(f"  {job.name}: " + str(error).replace("\n", "\n    "))
        if rest := [job.name for job, _ in failed[_MOST_NAMED:]]:
            more = ", ..." if len(rest) > 10 * _MOST_NAMED else ""
            lines.append(
                f"  and {'; '.join(rest[: 10 * _MOST_NAMED])}{more}. See each with --only."
            )
        selected = {job for job, _ in errors}
        none_started = all(
            isinstance(error, RefusedError) or (error and selected.intersection(job.earlier))
            for job, error in errors
        )
        raise (RefusedError if none_started else IncompleteError)("\n".join(lines))
