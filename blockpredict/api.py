"""`run`, `plan` and `predict`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from blockpredict.config import Activation, Config, Padding, Precision, key_of
from blockpredict.config.loading import ConfigLike, load_config
from blockpredict.errors import IncompleteError
from blockpredict.jobs.expanding import load_jobs
from blockpredict.jobs.planner import Planner
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.jobs.stored import Stored
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.results import JobResult, Output, Result
from blockpredict.scheduler.running import (
    EntryJob,
    plan_experiment,
    raise_for_failures,
    run_experiment,
)
from blockpredict.scheduler.scheduler import run_job
from blockpredict.tools.summary import JobSummary, summarize
from blockpredict.volumes.alignment import aligned
from blockpredict.volumes.opening import wrap_array
from blockpredict.volumes.sources import Sources

if TYPE_CHECKING:
    import torch

OutputLike = str | os.PathLike[str] | Mapping[str, Any]


def run(
    config: ConfigLike,
    *,
    overwrite: bool = False,
    serial: bool = False,
    progress: bool = False,
    only: Mapping[str, Any] | None = None,
    redo: str | Sequence[str] = (),
) -> Any:
    """Predict, or resume, as `blockpredict run` does. `config` is a path, a dict or a `Config`.

    Returns a `Result`, or a list of `JobResult` for a config with `for_each` or `steps`.
    Raises a `RefusedError` before anything is written, or `IncompleteError` with blocks left.
    """
    loaded = load_jobs(config, only=_as_options(only))
    edited = Redo.parse([redo] if isinstance(redo, str) else redo)
    if isinstance(loaded, Config):
        return _run(loaded, Sources(loaded), overwrite, serial, progress, edited)
    if progress:
        from blockpredict.cli.experiment_display import show_run

        jobs = show_run(loaded, serial, overwrite, edited)
    else:
        jobs = run_experiment(loaded, Observer(), serial, overwrite, edited)
        raise_for_failures([(job.entry, job.error) for job in jobs])
    return [_result_of(job) for job in jobs]


def plan(
    config: ConfigLike, *, overwrite: bool = False, only: Mapping[str, Any] | None = None
) -> Any:
    """Say what `run` would do, and write nothing.

    Returns a `PlanSummary`, or a list of `JobSummary` for a config with `for_each` or `steps`.
    """
    loaded = load_jobs(config, only=_as_options(only))
    if isinstance(loaded, Config):
        with contextlib.closing(Sources(loaded)) as sources:
            return summarize(Planner(loaded, sources).decide(overwrite))
    summaries, errors = [], []
    for each in plan_experiment(loaded, overwrite):
        errors.append((each.entry, each.error))
        if each.decision:
            summaries.append(JobSummary(**dict(summarize(each.decision)), values=each.entry.values))
    raise_for_failures(errors)
    return summaries


def _as_options(only: Mapping[str, Any] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (only or {}).items()]


def _result_of(job: EntryJob) -> JobResult:
    plan, ended = Stored.read(job.config).own_plan(job.config), job.progress
    assert ended
    if plan is None:
        raise IncompleteError(f"The output of {job.entry.name} was deleted during the run.")
    return JobResult(**vars(Result.of(plan, ended)), values=job.entry.values)


def predict(
    module: "torch.nn.Module",
    array: Any,
    output: OutputLike,
    *,
    normalize: str | Mapping[str, Any] | None = None,
    pad: Padding = "zeros",
    axes: Sequence[str] | None = None,
    voxel_size: Sequence[float] | None = None,
    offset: Sequence[float] | None = None,
    units: str | None = None,
    activation: Activation = "none",
    precision: Precision = "tf32",
    input_shape: Sequence[int] | None = None,
    context: Sequence[int] | None = None,
    step: Sequence[int] | None = None,
    overlap: float | None = None,
    dtype: str | None = None,
    roi: Mapping[str, Any] | None = None,
    mask: Any = None,
    block_shape: Sequence[int] | None = None,
    device: str = "auto",
    run_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Output:
    """Apply a copy of a live module to a numpy, zarr or funlib.persistence array, in this process.

    Keywords mean what the config's keys do. `array` may be a list, for a model with several
    inputs. `output` is a path, or a mapping with the keys of a config's output. A numpy `mask`
    lies on the input's grid. The same call resumes.
    """
    from blockpredict.models.loaders.in_memory import wrap_module  # torch takes seconds to import

    arrays = list(array) if isinstance(array, list | tuple) else [array]
    reading = {"normalize": normalize, "pad": pad, "axes": axes}
    placing = {"voxel_size": voxel_size, "offset": offset, "units": units}
    writing = dict(output) if isinstance(output, Mapping) else {"path": output}
    config = load_config(
        {
            "model": {
                "factory": "in_memory:module",
                "activation": activation,
                "precision": precision,
                "input_shape": input_shape,
                "context": context,
                "step": step,
                "overlap": overlap,
            },
            "input": [{"path": _location(each), **reading, **placing} for each in arrays],
            "output": {"dtype": dtype, **writing},
            "roi": roi,
            "mask": None if mask is None else _location(mask),
            "blocks": {"shape": block_shape},
            "workers": {"device": device},
            "run_dir": run_dir,
        }
    )
    sources = Sources(config)
    sources.model = wrap_module(module)
    first, *others = [
        wrap_array(each, setting, key_of("input", index, len(arrays)))
        for index, (each, setting) in enumerate(zip(arrays, config.input, strict=True))
    ]
    further = zip(others, config.input[1:], strict=True)
    sources.inputs = [first, *(aligned(each, first.facts, setting) for each, setting in further)]
    if config.mask:
        sources.mask = aligned(wrap_array(mask, config.mask, "mask"), first.facts, config.mask)
    return _run(config, sources, overwrite, serial=True, progress=progress)[0]


def _location(array: Any) -> str:
    """Return the folder of a zarr array on disk, so that no output can be laid over it."""
    stored = getattr(array, "_source_data", array)  # inside a funlib.persistence array
    root = getattr(getattr(stored, "store", None), "root", None)
    return str(root / stored.path) if root else f"memory://{type(array).__name__}"


def _run(
    config: Config,
    sources: Sources,
    overwrite: bool,
    serial: bool,
    progress: bool,
    redo: Redo = NO_REDO,
) -> Result:
    observer = Observer()
    if progress:
        from blockpredict.cli.run_display import RunDisplay

        observer = RunDisplay(serial)
    outcome = run_job(config, sources, observer, serial, overwrite, redo)
    return Result.of(outcome.plan, outcome.progress)
