"""`run`, `plan`, `score` and `predict`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from blockpredict.config import Activation, Padding, Precision, key_of
from blockpredict.config.loading import ConfigLike, load_config
from blockpredict.errors import IncompleteError
from blockpredict.jobs.expanding import load_jobs
from blockpredict.jobs.job import Jobs
from blockpredict.jobs.outlook import plan_jobs
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.jobs.stored import Stored
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.results import JobResult, Output, Result
from blockpredict.scheduler.scheduler import run_jobs
from blockpredict.tasks.task import sources_of
from blockpredict.tools.score import JobScore, Reference, Score, score_jobs
from blockpredict.tools.summary import JobSummary, summarize
from blockpredict.volumes.alignment import aligned
from blockpredict.volumes.opening import wrap_array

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
    """Predict or segment, or resume, as `blockpredict run` does.

    `config` is a path, a dict or a `Config`. Paths in a dict start at the current folder.
    `overwrite` and `serial` are as the command's options, `redo` is one text or several, and `only`
    is such as `{"crop": "a"}`. With `progress`, it prints the plan, the progress and a summary.

    It returns a `Result` once every block is stored, or a list of `JobResult` for a config with
    `for_each` or `steps`. It raises a `RefusedError` before anything is written, or
    `IncompleteError` with blocks left. If one of many jobs fails, the others still run first.
    """
    jobs = load_jobs(config, only=_as_options(only))
    edited = Redo.parse([redo] if isinstance(redo, str) else redo)
    results = _run(jobs, overwrite, serial, progress, edited)
    return results if jobs.is_many else results[0]


def plan(
    config: ConfigLike, *, overwrite: bool = False, only: Mapping[str, Any] | None = None
) -> Any:
    """Say what `run` would do, and write nothing.

    Returns a `PlanSummary`, or a list of `JobSummary` for a config with `for_each` or `steps`.
    """
    jobs = load_jobs(config, only=_as_options(only))
    summaries, errors = [], []
    for each in plan_jobs(jobs, overwrite):
        errors.append((each.job, each.error))
        summaries += [(summarize(each.decision), each.job.values)] if each.decision else []
    jobs.raise_for_failures(errors)
    if not jobs.is_many:
        return summaries[0][0]
    return [JobSummary(**dict(summary), values=values) for summary, values in summaries]


def score(
    config: ConfigLike,
    *,
    truth: OutputLike | None = None,
    skeletons: str | os.PathLike[str] | None = None,
    skeleton_units: str | None = None,
    only: Mapping[str, Any] | None = None,
) -> Any:
    """Compare outputs with true labels or SWC files, as `blockpredict score` does.

    `truth` is a path, or a dict with a mask's keys. It returns a `JobScore`, or for a config with
    `for_each` or `steps` a list of them, best first.
    """
    jobs = load_jobs(config, only=_as_options(only))
    keys = truth if truth is None or isinstance(truth, Mapping) else {"path": os.fspath(truth)}
    traced = None if skeletons is None else os.fspath(skeletons)
    scored, errors = score_jobs(jobs, Reference(keys, traced, skeleton_units))
    jobs.raise_for_failures(errors)
    scores = [
        JobScore(
            **dict(each.first),
            values=each.job.values,
            outputs=tuple(output for output in each.outputs if isinstance(output, Score)),
        )
        for each in scored
    ]
    return scores if jobs.is_many else scores[0]


def _as_options(only: Mapping[str, Any] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (only or {}).items()]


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
    statistics: Literal["tile", "fixed"] = "tile",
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
    """Apply a module that you already have to an array, in this process and on one device.

    It works on a copy in eval mode, so you can call it in the middle of training. The same call
    resumes an interrupted one. Other weights or another array need `overwrite=True`.

    - `array` is a numpy, zarr or funlib.persistence array, or a list of them for a model with
      several inputs. zarr and funlib arrays bring their own voxel size and offset.
    - `output` is a path, or a dict with the keys of one output. For several outputs, use `run`.
    - `mask` is an array. With the input's shape and no voxel size, it lies on the input's grid.
    - `block_shape` is `blocks.shape`. The other keywords mean what the config's keys of those names
      do, so unsigned integers are scaled to [0, 1] unless `normalize` says otherwise.
    """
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
                "statistics": statistics,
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
    sources = sources_of(config, {"module": module})
    first, *others = [
        wrap_array(each, setting, key_of("input", index, len(arrays)))
        for index, (each, setting) in enumerate(zip(arrays, config.input, strict=True))
    ]
    further = zip(others, config.input[1:], strict=True)
    sources.inputs = [first, *(aligned(each, first.info, setting) for each, setting in further)]
    if config.mask:
        sources.mask = aligned(wrap_array(mask, config.mask, "mask"), first.info, config.mask)
    return _run(Jobs.of_one(config, sources), overwrite, serial=True, progress=progress)[0][0]


def _location(array: Any) -> str:
    """Return the folder of a zarr array on disk, so that no output can be laid over it."""
    stored = getattr(array, "_source_data", array)  # inside a funlib.persistence array
    root = getattr(getattr(stored, "store", None), "root", None)
    return str(root / stored.path) if root else f"memory://{type(array).__name__}"


def _run(
    jobs: Jobs, overwrite: bool, serial: bool, progress: bool, redo: Redo = NO_REDO
) -> list[Result]:
    if progress:
        from blockpredict.cli.run import show_run

        runs = show_run(jobs, serial, overwrite, redo)
    else:
        runs = run_jobs(jobs, Observer(), serial, overwrite, redo)
        jobs.raise_for_failures([(each.job, each.error) for each in runs])
    results = []
    for each in runs:
        plan = Stored.read(each.config).own_plan(each.config)
        if plan is None or each.progress is None:
            raise IncompleteError(f"{each.config.output[0].path} was deleted during the run.")
        result = Result.of(plan, each.progress)
        results.append(
            JobResult(**vars(result), values=each.job.values) if jobs.is_many else result
        )
    return results
