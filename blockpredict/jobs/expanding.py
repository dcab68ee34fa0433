"""A config with `for_each`, `steps` or a plate, expanded into ordinary jobs."""

import functools
import graphlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import xxhash

from blockpredict.config import Config, VolumeConfig, is_url
from blockpredict.config.fields import without_scheme
from blockpredict.config.loading import ConfigLike, ConfigText, read_config
from blockpredict.config.templates import (
    PLACEHOLDER,
    VolumeKey,
    filled,
    first_path,
    names_in,
    open_to_raw_keys,
    with_defaults,
)
from blockpredict.errors import ConfigError
from blockpredict.jobs.chain_measured import describe_measured
from blockpredict.jobs.chain_times import follow_time_lapses
from blockpredict.jobs.combinations import (
    STEP,
    Values,
    check_count,
    combinations,
    names_of,
    with_parents,
)
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.plates import Plate, field_config, read_plate
from blockpredict.jobs.sparing import Reads
from blockpredict.storage.locations import plain_location
from blockpredict.tables import FORMATS, output_format
from blockpredict.tasks.task import task_named

_SESSION_FOLDERS = ".blockpredict-runs"


def load_jobs(source: ConfigLike, overrides: Sequence[str] = (), only: Sequence[str] = ()) -> Jobs:
    """Load a config of one job or of many. `only` has `NAME=VALUE`, as `--only` takes it."""
    text = read_config(source, overrides)
    steps = _steps_of(text.data)
    if {"for_each", "steps"} & text.data.keys():
        chains, found = _expand(text, steps)
    else:
        config = source if isinstance(source, Config) and not overrides else text.validate()
        if not any(map(read_plate, config.input[0].paths)):
            if only:
                raise ConfigError("--only needs for_each, steps or a plate. Leave it out.")
            return Jobs.of_one(config)
        chains, found = [[Job({}, config, combinations=[{}])]], []
    chains, plates = _by_field(chains)
    jobs = _in_order(list(dict.fromkeys(job for chain in chains for job in chain)))
    _share_work(jobs)
    for chain in chains:
        first = next((job for job in chain if job.earlier == job.only_measures), chain[0])
        for job in chain:
            job.first_step = job.first_step or first.config
    beside = _fixed_folder(text, next(iter(steps.values())))
    sessions = beside / _SESSION_FOLDERS / _short_hash(_outputs(steps))
    selection = f"only-{_short_hash(sorted(only))}" if only else "all"
    reads = Reads([job.config for job in jobs], found)
    return Jobs(_selected(jobs, only), sessions / selection, True, bool(only), plates, reads)


def _steps_of(data: Mapping[str, Any]) -> dict[str | None, dict[str, Any]]:
    """Return the settings of each step, with the defaults from the top."""
    top = _top(data)
    if "steps" not in data:
        return {None: top}
    steps = data["steps"]
    if not (isinstance(steps, Mapping) and steps):
        raise ConfigError("steps must map a name to each step, as in {first: {model: ...}}.")
    for name, step in steps.items():
        if not isinstance(step, Mapping):
            raise ConfigError(f"steps.{name} must be a mapping with the keys of a job.")
        if nested := step.keys() & {"for_each", "steps"}:
            raise ConfigError(f"steps.{name} has {min(nested)}. Move it to the top of the config.")
        if not isinstance(name, str):
            raise ConfigError(f"The name of step {name} is not text. Put it in quotes.")
    return {name: with_defaults(step, top) for name, step in steps.items()}


def _expand(
    text: ConfigText, steps: Mapping[str | None, dict[str, Any]]
) -> tuple[list[list[Job]], list[str]]:
    """Return the job of each step, for each combination. Combinations can share an early step.

    Also return the paths that match the input's pattern, but are taken for outputs.
    """
    rows: list[Values] = [{}]
    found: list[str] = []
    used: dict[str | None, set[str]] = {step: set() for step in steps}
    if "for_each" in text.data:
        for_each = text.data["for_each"]
        names = names_of(for_each)
        used = {s: names_in(each, names, f"steps.{s}" if s else "") for s, each in steps.items()}
        if unused := [name for name in names if not any(name in each for each in used.values())]:
            raise ConfigError(
                f"for_each.{unused[0]} is used nowhere. Write {{{unused[0]}}} into the settings "
                "and into the output's path, or remove it."
            )
        rows, found = combinations(
            for_each, _first_input(steps), _outputs(steps), text.folder, len(steps)
        )
    jobs: dict[str, Job] = {}
    chains = []
    # Until the paths show which volumes are raw data, none takes the keys that describe it.
    unknown = {step: _open_to_raw_keys(text, step) for step in steps}
    for row in rows:
        chain = []
        for step in steps:
            values = {name: value for name, value in row.items() if name in used[step]}
            values |= {STEP: step} if step else {}
            if (key := repr(values)) not in jobs:
                jobs[key] = _job(text, step, values, unknown[step])
            jobs[key].combinations.append(row | values)
            chain.append(jobs[key])
        chains.append(chain)
    if any(unknown.values()):
        writers = _writers(list(jobs.values()))
        for job in jobs.values():
            step, volumes = job.values[STEP], {"input": job.config.input, "mask": [job.config.mask]}
            outputs = {(k, i) for k, i in unknown[step] if _writer_of(volumes[k][i], writers)}
            if outputs != unknown[step]:
                job.config = _job(text, step, job.values, outputs).config
    return chains, found


def _top(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in ("for_each", "steps")}


def _open_to_raw_keys(text: ConfigText, step: str | None) -> set[VolumeKey]:
    return open_to_raw_keys(text.data["steps"][step], text.data) if step else set()


def _job(text: ConfigText, step: str | None, values: Values, outputs: set[VolumeKey]) -> Job:
    """`outputs` are those of its volumes that other steps write."""
    written = text.data["steps"][step] if step else {}
    settings = with_defaults(written, _top(text.data), outputs)
    own = filled(settings, {name: value for name, value in values.items() if name != STEP})
    job_name = " ".join(f"{name}={value}" for name, value in values.items())
    if isinstance(own.get("run_dir"), str | os.PathLike) and "run_dir" not in written:
        # One folder for all: each job gets its own inside, by the values that it lacks.
        in_path = {match[1] for match in PLACEHOLDER.finditer(str(settings["run_dir"]))}
        parts = [f"{n}={quote(str(v), safe='')}" for n, v in values.items() if n not in in_path]
        own["run_dir"] = str(Path(own["run_dir"], *parts))
    config = text.validate_job(own, step, job_name)
    return Job(
        values,
        config,
        shares_roi=bool(step and config.roi and "roi" not in written),
        shares_mask=bool(step and config.mask and "mask" not in written),
    )


def _by_field(chains: list[list[Job]]) -> tuple[list[list[Job]], dict[str, Plate]]:
    """Repeat each chain that starts from a plate for each of its fields."""
    plate_at = functools.cache(read_plate)
    plates: dict[str, Plate] = {}
    fields: dict[tuple[Job, str], Job] = {}
    result = []
    for chain in chains:
        outputs = {output.blocks_path for job in chain for output in job.config.output}
        read = [path for job in chain for path in job.read_paths() if path not in outputs]
        plate = plate_at(read[0]) if read else None
        if plate is None:
            result.append(chain)
            continue
        plates |= dict.fromkeys(outputs, plate)
        paths = outputs | set(filter(plate_at, read))
        for well, number in plate.fields():
            values, path = {"well": well, "field": number}, f"{well}/{number}"
            for job in chain:
                if (job, path) not in fields:
                    rows = [row | values for row in job.combinations]
                    config = field_config(job.config, path, paths)
                    fields[job, path] = replace(
                        job,
                        values=job.values | values,
                        config=config,
                        combinations=rows,
                        readers=[],
                    )
            result.append([fields[job, path] for job in chain])
        check_count(len(fields))
    return result, plates


def _outputs(steps: Mapping[str | None, dict[str, Any]]) -> list[str]:
    """Return the path of every output as it is written, and that of its blocks."""
    sections = [settings.get("output") for settings in steps.values()]
    each = [o for s in sections for o in (s if isinstance(s, list | tuple) else [s])]
    paths = []
    for written in filter(None, map(first_path, each)):
        path, suffix = without_scheme(written), FORMATS[output_format(written)].blocks_suffix
        paths += [path, path.rstrip("/") + suffix] if suffix else [path]
    return paths


def _first_input(steps: Mapping[str | None, dict[str, Any]]) -> str | None:
    """Return the first input's path of the first step that does not read another."""
    paths = (first_path(settings.get("input")) for settings in steps.values())
    written = tuple(f"{output}/" for output in _outputs(steps))
    return next(
        (path for path in paths if path and not f"{without_scheme(path)}/".startswith(written)),
        None,
    )


def _in_order(jobs: list[Job]) -> list[Job]:
    """Link each job to those that it reads. Sort by depth, and keep equal models together."""
    writers = _writers(jobs)
    _refuse_reading_exports(jobs, writers)
    for job in jobs:
        _check_lists(job, writers)
        found = (_writer_of(volume, writers) for volume in job.config.volumes)
        job.earlier = [each for each in dict.fromkeys(found) if each and each is not job]
        fed = [_writer_of(volume, writers) for volume in (*job.config.input, job.config.mask)]
        job.only_measures = [each for each in job.earlier if each not in fed]
        for earlier in job.earlier:
            earlier.readers.append(job)
    depth: dict[Job, int] = {}
    try:
        for job in graphlib.TopologicalSorter({j: j.earlier for j in jobs}).static_order():
            depth[job] = 1 + max((depth[earlier] for earlier in job.earlier), default=0)
    except graphlib.CycleError as error:
        cycle = ", then ".join(job.name for job in error.args[1])
        raise ConfigError(
            f"These jobs read each other's outputs in a cycle: {cycle}. "
            "Correct an input or an output, so that one of them can start."
        ) from error
    follow_time_lapses(list(depth), functools.partial(_writer_of, writers=writers))
    describe_measured(list(depth), functools.partial(_writer_of, writers=writers))
    models: dict[str, int] = {}
    rank = {job: models.setdefault(_model_of(job.config), len(models)) for job in jobs}
    return sorted(jobs, key=lambda job: (depth[job], rank[job]))


def _model_of(config: Config) -> str:
    return repr(task_named(config.task).model_to_preload(config))


def _refuse_reading_exports(jobs: list[Job], writers: Mapping[str, Job]) -> None:
    """Refuse a job that reads another's export, which does not record its edits."""
    blocks_of = {o.path: o.blocks_path for j in jobs for o in j.config.output if o.is_exported}
    for job in jobs if blocks_of else ():
        for file in (parent for path in job.read_paths() for parent in with_parents(path)):
            if file in blocks_of and writers[blocks_of[file]] is not job:
                raise ConfigError(
                    f"The job {job.name} reads {file}, which another job exports. "
                    f"Read its blocks instead, at {blocks_of[file]}."
                )


def _check_lists(job: Job, writers: Mapping[str, Job]) -> None:
    """Refuse a list of channels that holds a job's output, which can't be planned ahead."""
    for volume in job.config.volumes:
        for path in volume.paths if len(volume.paths) > 1 else ():
            if any(parent in writers for parent in with_parents(plain_location(path))):
                raise ConfigError(
                    f"The job {job.name} lists {path} as a channel, but a job of this config "
                    "writes it. Make it an input of its own, or run that job first, on its own."
                )


def _share_work(jobs: list[Job]) -> None:
    """Let each task point its jobs to what an earlier one of them computes too."""
    for name in {job.config.task for job in jobs}:
        own = [job for job in jobs if job.config.task == name]
        configs = task_named(name).sharing_work([job.config for job in own])
        for job, config in zip(own, configs, strict=True):
            job.config = config


def _writer_of(volume: VolumeConfig | None, writers: Mapping[str, Job]) -> Job | None:
    """Return the job whose output a volume is, or holds it as a level."""
    paths = map(plain_location, volume.paths if volume else ())
    above = (parent for path in paths for parent in with_parents(path))
    return next((writers[path] for path in above if path in writers), None)


def _writers(jobs: list[Job]) -> dict[str, Job]:
    """Return the job that writes each output. Refuses two that would write to one place."""
    writers: dict[str, Job] = {}
    extras: dict[str, Job] = {}
    folders: dict[Path, Job] = {}
    for job in jobs:
        for output in job.config.output:
            if (other := writers.setdefault(output.blocks_path, job)) is not job:
                raise _shared(other, job, f"the output {output.path}", "output's path")
            for key, path in output.extra_paths.items():
                if (other := extras.setdefault(path, job)) is not job:
                    raise _shared(other, job, f"the {key} {path}", f"path of the {key}")
        if (other := folders.setdefault(job.config.run_folder, job)) is not job:
            raise _shared(other, job, f"the run folder {job.config.run_folder}", "run_dir")
    for job in jobs if extras else ():
        for volume in (*job.config.input, job.config.mask, *job.config.measured.values()):
            if volume and (writer := _writer_of(volume, extras)):
                raise ConfigError(
                    f"The job {job.name} reads {volume.paths[0]}, which {writer.name} writes "
                    "besides its output. Put that job into a config of its own, and run it later."
                )
    for path, job in writers.items():
        for parent in with_parents(path):
            if (other := writers.get(parent, job)) is not job:
                raise _shared(other, job, f"the output {parent}", "output's path")
    return writers


def _shared(one: Job, other: Job, place: str, key: str) -> ConfigError:
    names = [n for n in one.values if n != STEP and one.values[n] != other.values.get(n)]
    fix = f"Put {{{names[0]}}} into the {key}." if names else f"Give each its own {key}."
    return ConfigError(f"The jobs {one.name} and {other.name} both write to {place}. {fix}")


def _selected(jobs: list[Job], only: Sequence[str]) -> list[Job]:
    """Keep the jobs that have one of the given values for each given name."""
    wanted: dict[str, set[str]] = defaultdict(set)
    for item in only:
        name, _, value = item.partition("=")
        rows = [row for job in jobs for row in job.combinations]
        if not all(name in row for row in rows):
            raise ConfigError(
                f"--only {item}: write NAME=VALUE, with one of the names {', '.join(rows[0])}."
            )
        known = dict.fromkeys(str(row[name]) for row in rows)
        if value not in known:
            shown = ", ".join(list(known)[:12]) + (", ..." if len(known) > 12 else "")
            raise ConfigError(f"--only {item} matches no job. The values of {name} are: {shown}.")
        wanted[name].add(value)
    kept = [
        job
        for job in jobs
        if any(all(str(row[n]) in wanted[n] for n in wanted) for row in job.combinations)
    ]
    if not kept:
        raise ConfigError(f"No job has all of {', '.join(only)}. Give fewer --only.")
    return kept


def _fixed_folder(text: ConfigText, settings: Mapping[str, Any]) -> Path:
    """Return a folder beside the outputs that depends on no value, and is not in a zarr."""
    template = str(settings.get("run_dir") or first_path(settings.get("output")))
    template = without_scheme(template)
    fixed = PLACEHOLDER.split(template)[0] if "for_each" in text.data else template
    if is_url(fixed):
        return text.folder
    if not ("run_dir" in text.data and fixed == template):
        fixed = os.path.dirname(fixed)  # noqa: PTH120 (Path drops a closing slash)
    folder = text.folder / os.path.expanduser(fixed)  # noqa: PTH111
    containers = [place for place in (folder, *folder.parents) if place.suffix.lower() == ".zarr"]
    return containers[-1].parent if containers else folder


def _short_hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())[:8]
