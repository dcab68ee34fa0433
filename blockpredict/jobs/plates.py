"""OME-Zarr plates: a job for each field of each well, and the same wells in the output."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from blockpredict.config import Config, OutputConfig, is_url
from blockpredict.errors import ConfigError, OutputError, VolumeError
from blockpredict.outputs.existing import read_metadata
from blockpredict.outputs.metadata import group_metadata
from blockpredict.storage.folder import Folder

_WHOLE_PLATE = "blockpredict_whole_plate"  # an attribute of an output, while it lacks fields


@dataclass(frozen=True)
class Plate:
    """The `plate` attribute of an input, and the `images` of each of its wells by path."""

    attributes: Mapping[str, Any]
    wells: Mapping[str, list[dict[str, Any]]]

    def fields(self) -> list[tuple[str, str]]:
        """Return the path of each field's well, such as `A/1`, and the field's own."""
        return [(well, image["path"]) for well, images in self.wells.items() for image in images]


def read_plate(path: str | None) -> Plate | None:
    """Return the plate in a local folder, or None if there is something else.

    An output that lacks fields is read with all that it should have, so that none is overlooked.
    """
    plate = _ome_attribute(path, "plate") if path and not is_url(path) else None
    if path is None or plate is None:
        return None
    try:
        whole = _attributes(path).get(_WHOLE_PLATE) or {}
        plate = whole.get("plate", plate)
        wells = whole.get("wells") or {
            well["path"]: _ome_attribute(f"{path}/{well['path']}", "well")
            for well in plate["wells"]
        }
        if missing := [name for name, well in wells.items() if not well]:
            raise VolumeError(
                f"The plate {path} lists the well {missing[0]}, which is missing. Restore it, or "
                "use for_each with `found` for the wells that are there."
            )
        found = Plate(plate, {name: list(well["images"]) for name, well in wells.items() if well})
        parts = [part for field in found.fields() for part in "/".join(field).split("/")]
        if not parts or {"", ".", ".."} & set(parts):
            raise ValueError("it has no fields, or a path that leads out of it")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise VolumeError(f"{path} is not a valid OME-Zarr plate ({error!r}). Fix it.") from error
    return found


def _with_own_extras(output: OutputConfig, field: str) -> OutputConfig:
    """Give a field its own table, graph and meshes, such as objects-A-1-0.csv."""
    extras = output.extras
    for key, shared in output.extra_paths.items():
        stem, suffix = os.path.splitext(shared)  # noqa: PTH122 (it may be a URL)
        path = f"{stem}-{field.replace('/', '-')}{suffix}"
        extras[key] = extras[key] | {"path": path} if isinstance(extras[key], dict) else path
    return output.model_copy(update=extras)


def field_config(config: Config, field: str, plates: Collection[str]) -> Config:
    """Return a job's config for one field. `plates` has the paths that stand for plates."""

    def inside(section: Any) -> Any:
        if isinstance(section and section.path, tuple) and set(section.path) & set(plates):
            raise ConfigError("A list of channels can't hold a plate. Make it an input of its own.")
        is_plate = section is not None and section.path in plates
        return (
            section.model_copy(update={"path": f"{section.path}/{field}"}) if is_plate else section
        )

    for output in config.output:
        if output.format != "zarr":
            raise ConfigError(
                "The input is a plate, which only OME-Zarr can hold. Change the output's path."
            )
        if output.layout != "ome" and "layout" in output.model_fields_set:
            raise ConfigError("The input is a plate, whose fields need `layout: ome`. Set that.")
    return config.model_copy(
        update={
            "input": tuple(map(inside, config.input)),
            "mask": inside(config.mask),
            "output": tuple(
                _with_own_extras(inside(o).with_measured(inside), field).model_copy(
                    update={"layout": "ome"}
                )
                for o in config.output
            ),
            "run_dir": config.run_dir and f"{config.run_dir}/{field}",
        }
    )


def describe_plate(path: str, plate: Plate) -> None:
    """Write the metadata of an output plate, with the fields that it has so far."""
    wells, zarr_format = {}, None
    for well, images in plate.wells.items():
        found = [(image, read_metadata(f"{path}/{well}/{image['path']}")) for image in images]
        if present := [(image, metadata) for image, metadata in found if metadata]:
            wells[well], zarr_format = [image for image, _ in present], present[0][1]["zarr_format"]
    if zarr_format is None:
        return
    for well, images in wells.items():
        _set_group(f"{path}/{well.partition('/')[0]}", zarr_format, {})
        _set_group(f"{path}/{well}", zarr_format, {"well": {"images": images}})
    listed = [well for well in plate.attributes["wells"] if well["path"] in wells]
    own = {key: value for key, value in plate.attributes.items() if key != "version"}
    whole = {"plate": own, "wells": {w: {"images": images} for w, images in plate.wells.items()}}
    lacks_fields = any(wells.get(well, []) != images for well, images in plate.wells.items())
    _set_group(
        path, zarr_format, {"plate": own | {"wells": listed}}, whole if lacks_fields else None
    )


def _set_group(
    path: str, zarr_format: int, ome: dict[str, Any], whole: dict[str, Any] | None = None
) -> None:
    attributes = {key: value | {"version": "0.4"} for key, value in ome.items()}
    if ome and zarr_format == 3:
        attributes = {"ome": {"version": "0.5", **ome}}
    metadata = read_metadata(path)
    old = metadata or group_metadata(zarr_format, {})
    kept = {key: value for key, value in old["attributes"].items() if key != _WHOLE_PLATE}
    attributes |= {_WHOLE_PLATE: whole} if whole else {}
    if (new := old | {"attributes": kept | attributes}) != metadata:
        Folder(path).write_zarr_metadata(new)


def _ome_attribute(path: str, name: str) -> dict[str, Any] | None:
    attributes = _attributes(path)
    inner = attributes.get("ome", attributes)
    found = inner.get(name) if isinstance(inner, dict) else None
    return found if isinstance(found, dict) else None


def _attributes(path: str) -> dict[str, Any]:
    """Return those of a zarr group, or none if there is something else."""
    if not any(os.path.isfile(f"{path}/{file}") for file in (".zgroup", "zarr.json")):  # noqa: PTH113
        return {}
    try:
        return dict((read_metadata(path) or {}).get("attributes", {}))
    except OutputError:  # opening it as a volume will say what is wrong
        return {}
