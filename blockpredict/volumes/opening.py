"""Opening a config's `input` or `mask` as a `Volume`."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from blockpredict.config import InputConfig, VolumeConfig, is_url
from blockpredict.config.credentials import without_credentials
from blockpredict.errors import (
    RefusedError,
    UnclearError,
    UnfinishedInputError,
    VolumeError,
    describe,
)
from blockpredict.geometry.volume_info import Header, VolumeInfo
from blockpredict.storage.locations import is_pattern, split_at_file
from blockpredict.storage.zarr import multiscales_of
from blockpredict.volumes.array_like import from_factory, from_object
from blockpredict.volumes.axes import is_as_guessed, resolve_axes
from blockpredict.volumes.channel_files import joined
from blockpredict.volumes.metadata import parse_metadata
from blockpredict.volumes.placement import resolve_placement
from blockpredict.volumes.reading import open_stored
from blockpredict.volumes.replaced import with_replacements
from blockpredict.volumes.stored import StoredArray
from blockpredict.volumes.time_axis import resolve_time
from blockpredict.volumes.volume import StoredVolume, Volume

_UNCHUNKED_SIDE = 64


def open_volume(config: VolumeConfig, key: str) -> Volume:
    """Open a volume. `key` is its name in messages: `input`, `input.1` or `mask`."""
    if factory := config.factory:
        return _open_with(lambda: from_factory(factory, config.args, f"{key}.factory"), config, key)
    if len(config.paths) > 1:
        return _open_channels(config, key)
    return _open_with(lambda: open_stored(str(config.path), config.gaps), config, key)


def wrap_array(array: Any, config: VolumeConfig, key: str) -> Volume:
    """Wrap an array object, with its own metadata, as a `Volume`.

    `config.path` is only a label. Closing the volume leaves the array open.
    """
    return _open_with(lambda: from_object(array), config, key)


def wrap_stored(stored: StoredArray, config: VolumeConfig, key: str) -> Volume:
    """Wrap an array that no reader has opened, such as the planned output of another job."""
    return _open_with(lambda: stored, config, key)


def storage_root(location: str) -> Path | None:
    """Return the local file or folder that holds a path's voxels, with symbolic links resolved."""
    if is_url(location):
        return None
    file, _ = split_at_file(location)
    path = file or Path(location)
    return (path.parent if is_pattern(path) else path).resolve()


def _open_channels(config: VolumeConfig, key: str) -> Volume:
    """Open a list of paths as the channels of one volume."""
    with ExitStack() as opened:
        plain = {"channels": None, "replace_sections": None}
        each = (config.model_copy(update={"path": path, **plain}) for path in config.paths)
        parts = [opened.enter_context(open_volume(part, key)) for part in each]
        whole = joined(parts, config, key)
        try:
            channels = _channels(whole.info.channels, config, key)
        except VolumeError as error:
            raise VolumeError(f"{key}: {without_credentials(config.location)} {error}") from error
        opened.pop_all()
    return with_replacements(whole.with_channels(channels), config)


def _open_with(opener: Callable[[], StoredArray], config: VolumeConfig, key: str) -> Volume:
    """Call `opener` and interpret its array. Prefix any error with the key and the location."""
    location = config.location
    name = f"{key}: {without_credentials(location)}"
    try:
        stored = opener()
    except UnclearError as error:
        raise VolumeError(f"{name} {error.message(key)}") from error
    except VolumeError as error:
        raise type(error)(f"{name} {without_credentials(str(error))}") from error
    except RefusedError:
        raise
    except Exception as error:
        raise VolumeError(
            f"{name} can't be opened: {without_credentials(describe(error))}\n"
            f"Check {key}.{'factory' if config.factory else 'path'}, and that the data is intact "
            "and readable."
        ) from error
    try:
        volume = _interpret(stored, location, config, key)
    except VolumeError as error:
        stored.close()
        raise error.about(name) from error
    return with_replacements(volume, config)


def _interpret(stored: StoredArray, location: str, config: VolumeConfig, key: str) -> Volume:
    """Build a `Volume` from a stored array, by resolving its axes and its placement."""
    _check_voxels(stored)
    run = _finished_run(stored)
    record = run or stored.attributes.get("blockpredict", {})  # a TIFF has no run
    metadata = parse_metadata(stored)
    axes = resolve_axes(stored.shape, metadata, config, key)
    _check_doubts(stored, axes.roles, config, key)
    placement = resolve_placement(axes, metadata, config, key)

    # Where a role repeats, the longest axis takes it; the others have length 1.
    by_length = sorted(range(len(stored.shape)), key=stored.shape.__getitem__)
    positions = {axes.roles[axis]: axis for axis in by_length}
    lengths = dict.fromkeys("tcz", 1) | {role: stored.shape[i] for role, i in positions.items()}
    channels = _channels(lengths["c"], config, key)
    time = _time(lengths["t"], config, key)

    chunks = stored.chunks or (_UNCHUNKED_SIDE,) * len(stored.shape)
    chunk = {"z": 1} | {role: min(chunks[i], lengths[role]) for role, i in positions.items()}
    warnings = [*stored.warnings, *placement.warnings]
    raw_grid = None if config.voxel_size or config.offset else _raw_grid(record)
    info = VolumeInfo.model_validate(
        {
            "location": location,
            "format": stored.format,
            "ndim": len(axes.spatial),
            "shape": [lengths[role] for role in "zyx"],
            "channels": len(channels),
            "dtype": stored.dtype.name,
            "chunk_shape": [chunk[role] for role in "zyx"],
            "voxel_size": (1.0, *placement.voxel_size)[-3:],
            "offset": (0.0, *placement.offset)[-3:],
            "units": placement.units,
            "direction": placement.direction,
            "size_doubt": placement.size_doubt,
            "anchor": placement.anchor,
            "raw_grid": raw_grid
            and raw_grid | {"units": placement.units, "ndim": len(axes.spatial)},
            "origins": {"axes": axes.origin, **placement.origins},
            "time_axis": resolve_time(stored, axes.roles, metadata, lengths["t"]),
            "axes_as_guessed": is_as_guessed(axes, stored.shape, metadata, config),
            "warnings": [f"{key} {warning}." for warning in dict.fromkeys(warnings)],
            "run_id": str(run["run_id"]) if run else None,
            "redone": run.get("redone", ()),
        }
    )
    if info.axes_as_guessed and not (config.voxel_size or config.offset or config.units):
        header = record.get("header") and Header.model_validate(record["header"])
        if fields := stored.attributes.get("header_geometry"):
            header = Header(format=stored.format, fields=fields, grid=info.grid)
        info = info.model_copy(update={"header": header})
    return StoredVolume(stored, info, key, positions, channels, time)


def _check_voxels(stored: StoredArray) -> None:
    if stored.dtype.kind not in "buif":
        raise VolumeError(f"holds {stored.dtype}. Give an array of integers or floats.")
    if len(stored.shape) < 2 or 0 in stored.shape:
        raise VolumeError(f"has shape {list(stored.shape)}. Give an image or a volume.")


def _check_doubts(
    stored: StoredArray, roles: tuple[str, ...], config: VolumeConfig, key: str
) -> None:
    advice = {
        "axes": f": [{', '.join(roles)}] reads its shape {list(stored.shape)} as it is stored",
        "channels": ": [0, 1, 2] keeps the stored order, and [2, 1, 0] reverses it",
        "normalize": " to say what the model gets for the stored values, as with "
        "{from: [0, 255], to: [0, 1]}; or convert the file",
    }
    for doubt in stored.doubts:
        # A mask or a truth has no `normalize`: its stored values are labels.
        if getattr(config, doubt.settled_by, True) is None:
            raise VolumeError(
                f"{doubt.text}. Set {key}.{doubt.settled_by}{advice.get(doubt.settled_by, '')}."
            )


def _finished_run(stored: StoredArray) -> dict[str, Any]:
    """Return the record of the run that wrote this array, if any. Refuse an incomplete output."""
    images = [a.attributes for a in stored.ancestors if multiscales_of(a.attributes)]
    records = [attributes.get("blockpredict") for attributes in (stored.attributes, *images[:1])]
    runs = [record for record in records if isinstance(record, dict) and "run_id" in record]
    if not all(run.get("complete", False) for run in runs):
        raise UnfinishedInputError(
            f"is the output of a run that is not complete (run {runs[0]['run_id']}). "
            "Finish that run first."
        )
    return runs[0] if runs else {}


def _raw_grid(run: dict[str, Any]) -> dict[str, Any] | None:
    """Return the grid of the raw data that an output stems from, as its run recorded it."""
    if "raw_grid" in run or not run.get("inputs"):
        return run.get("raw_grid")
    # Earlier releases recorded only their own input, and gave one with no origin the offset 0.
    first = run["inputs"][0].get("resampled_from", run["inputs"][0])
    grid = {name: first[name] for name in ("shape", "voxel_size", "offset")}
    return grid | {"anchor": "stated" if any(first["offset"]) else "assumed"}


def _channels(count: int, config: VolumeConfig, key: str) -> tuple[int, ...]:
    if config.channels and max(config.channels) >= count:
        raise VolumeError(
            f"has {count} channel{'s' * (count > 1)}, but {key}.channels is "
            f"{list(config.channels)}. They count from 0; if an axis was misread, set {key}.axes."
        )
    return config.channels or tuple(range(count))


def _time(count: int, config: VolumeConfig, key: str) -> int:
    """Return the time point to read: of several, the first."""
    asked: Any = config.time
    if asked is None and count > 1:
        several = ", to a list or to `all`" * isinstance(config, InputConfig)
        raise VolumeError(
            f"has {count} time points. Set {key}.time to one of them (the first is 0){several}; "
            f"or set {key}.axes if that axis is not time."
        )
    times = asked if isinstance(asked, tuple) else (0 if asked in (None, "all") else asked,)
    if max(times) >= count:
        raise VolumeError(
            f"has {count} time point{'s' * (count > 1)}, but {key}.time is "
            f"{list(asked) if isinstance(asked, tuple) else asked}. They count from 0."
        )
    return int(times[0])
