"""OME-Zarr label images: marking them, and listing those in an image's `labels` group."""

from collections.abc import Iterator
from typing import Any

from blockpredict.outputs.containers import group_lock
from blockpredict.outputs.existing import read_metadata
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder
from blockpredict.storage.zarr import multiscales_of, ome_of

_LABEL = "image-label"


def with_label_attributes(output: OutputPlan, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return an OME-Zarr output's attributes, marked as a label image if it is one."""
    if not _holds_labels(output):
        return attributes
    label = {"source": {"image": "../../"}} if _labelled_image(output) else {}
    if output.zarr_format == 2:
        return attributes | {_LABEL: {"version": "0.4", **label}}
    return attributes | {"ome": attributes["ome"] | {_LABEL: label}}


def set_listed(path: str, listed: bool) -> None:
    """Add a label image to its group's list, or remove it. Other outputs are left as they are."""
    group, _, name = path.rpartition("/")
    if not group.endswith("/labels"):
        return
    own, folder = Folder(path).zarr_metadata(), Folder(group)
    if own is None or "source" not in ome_of(own["attributes"]).get(_LABEL, ()):
        return
    if _is_listed(folder, name) == listed:
        return
    with group_lock(group):
        metadata = folder.zarr_metadata() or {"attributes": {}}
        ome = ome_of(metadata["attributes"])
        names = [other for other in ome.get("labels") or () if other != name] + [name] * listed
        if own["zarr_format"] == 2:
            folder.update_attributes({"labels": names})
        else:
            ome = metadata["attributes"].get("ome", {})
            folder.update_attributes({"ome": {"version": "0.5", **ome, "labels": names}})


def label_warnings(plan: Plan) -> Iterator[str]:
    for output in plan.outputs:
        if (image := _labelled_image(output)) is None:
            continue
        levels = len(image.get("datasets", ()))
        if output.layout != "ome":
            yield (
                f"{output.blocks_path} is a plain array, which viewers don't list among the "
                f"image's labels. For that, set `layout: ome` and `levels: {levels}`."
            )
        elif output.levels != levels:
            yield (
                f"{output.blocks_path} has {output.levels} level(s), but OME-Zarr asks for as "
                f"many as its image has. Set `levels: {levels}`."
            )


def _holds_labels(output: OutputPlan) -> bool:
    return output.is_labels and "int" in output.dtype


def _is_listed(group: Folder, name: str) -> bool:
    attributes = (group.zarr_metadata() or {}).get("attributes", {})
    return name in (ome_of(attributes).get("labels") or ())


def _labelled_image(output: OutputPlan) -> dict[str, Any] | None:
    """Return the `multiscales` entry of the image whose labels an output holds, if any."""
    group = output.blocks_path.rpartition("/")[0]
    if not _holds_labels(output) or not group.endswith("/labels"):
        return None
    image = read_metadata(group.removesuffix("/labels")) or {}
    return next(iter(multiscales_of(image.get("attributes", {}))), None)
