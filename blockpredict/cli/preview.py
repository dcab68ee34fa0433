"""`preview`: saves the picture and prints its captions."""

from collections.abc import Sequence
from pathlib import Path

from PIL.Image import Image

from blockpredict.cli.terminal import say_rows
from blockpredict.config import Config
from blockpredict.errors import RefusedError
from blockpredict.geometry.blocks import ceil_div
from blockpredict.jobs.job import Jobs
from blockpredict.tools.contact_sheet import draw_contact_sheet
from blockpredict.tools.picture import draw_preview
from blockpredict.tools.preview import Preview, make_preview
from blockpredict.volumes.opening import storage_root

_MOST_ON_A_SHEET = 48


def show_previews(jobs: Jobs, picture: Path, at: list[int] | None) -> None:
    picture = picture.expanduser()
    for job in jobs.selected:
        _check_destination(job.config, picture)
    if len(jobs.selected) > 1:
        _show_contact_sheet(jobs, picture, at)
    else:
        _show_in_full(make_preview(jobs, jobs.selected[0], at), picture)


def _show_in_full(preview: Preview, picture: Path) -> None:
    _save(draw_preview(preview), picture)
    captions = [
        f"{panel.title}: {panel.caption}" + (f"; {panel.alarm}" if panel.alarm else "")
        for panel in preview.panels
    ]
    rows = [("At", f"voxel {list(preview.at)} of the input"), ("Values", "\n".join(captions))]
    say_rows([*rows, *preview.remarks, ("Picture", str(picture))])


def _show_contact_sheet(jobs: Jobs, picture: Path, at: Sequence[int] | None) -> None:
    """Preview jobs from all over the config, on one sheet."""
    chosen = jobs.selected[:: ceil_div(len(jobs.selected), _MOST_ON_A_SHEET)]
    cells: list[tuple[str, Preview | str]] = []
    for job in chosen:
        try:
            cells.append((job.name, preview := make_preview(jobs, job, at)))
            remarks = [row for row in preview.remarks if row[0] == "Warning"][:1]
        except RefusedError as error:
            cells.append((job.name, "no preview: see the terminal"))
            hint = " A later step can be previewed once those before it have run."
            remarks = [("Failed", f"{error}{hint * bool(job.earlier)}")]
        say_rows((label, f"{job.name}: {text}") for label, text in remarks)
    if not any(isinstance(each, Preview) for _, each in cells):
        raise RefusedError("No job could be previewed.")
    _save(draw_contact_sheet(cells), picture)
    shown = f"{len(chosen):,} of {len(jobs.selected):,}; for one in full, choose it with --only"
    say_rows([("Jobs", shown), ("Picture", str(picture))])


def _save(image: Image, picture: Path) -> None:
    try:
        image.save(picture, "PNG")
    except OSError as error:
        raise RefusedError(f"Can't write {picture}: {error.strerror}. Change -o.") from error


def _check_destination(config: Config, picture: Path) -> None:
    """Refuse a path for the picture that is not a PNG, has no folder, or lies in an input."""
    if picture.suffix.lower() != ".png":
        raise RefusedError(f"-o is {picture}. Give a file whose name ends in .png.")
    if not picture.parent.is_dir():
        raise RefusedError(f"-o is {picture}, but there is no folder {picture.parent}. Make it.")
    # It would replace a PNG input, or become one more section of a folder.
    paths = [path for volume in config.volumes for path in volume.paths]
    for root in filter(None, map(storage_root, paths)):
        if picture.resolve().is_relative_to(root):
            raise RefusedError(
                f"-o is {picture}, which would change the data in {root}. Write it elsewhere."
            )
