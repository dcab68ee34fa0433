"""`preview`: saves the picture and prints its captions."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from blockpredict.cli.terminal import say_rows
from blockpredict.config import Config
from blockpredict.engine.sources import Sources
from blockpredict.errors import RefusedError
from blockpredict.tools.picture import draw_preview
from blockpredict.tools.preview import make_preview
from blockpredict.volumes.opening import storage_root


def show_preview(config: Config, picture: Path, at: Sequence[int] | None) -> None:
    _check_destination(config, picture)
    with contextlib.closing(Sources(config)) as sources:
        preview = make_preview(config, sources, at)
    try:
        draw_preview(preview).save(picture, "PNG")
    except OSError as error:
        raise RefusedError(f"Can't write {picture}: {error.strerror}. Change -o.") from error
    captions = [
        f"{panel.title}: {panel.facts}" + (f"; {panel.alarm}" if panel.alarm else "")
        for panel in preview.panels
    ]
    rows = [("At", f"voxel {list(preview.at)} of the input"), ("Values", "\n".join(captions))]
    say_rows([*rows, *preview.remarks, ("Picture", str(picture))])


def _check_destination(config: Config, picture: Path) -> None:
    """Refuse a path for the picture that is not a PNG, has no folder, or lies in an input."""
    if picture.suffix.lower() != ".png":
        raise RefusedError(f"-o is {picture}. Give a file whose name ends in .png.")
    if not picture.parent.is_dir():
        raise RefusedError(f"-o is {picture}, but there is no folder {picture.parent}. Make it.")
    # It would replace a PNG input, or become one more section of a folder.
    for root in filter(None, map(storage_root, filter(None, [*config.input, config.mask]))):
        if picture.resolve().is_relative_to(root):
            raise RefusedError(
                f"-o is {picture}, which would change the data in {root}. Write it elsewhere."
            )
