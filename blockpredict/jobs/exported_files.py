"""The files that are in the way of those that a run would export."""

import os

from blockpredict.errors import OutputError
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages import stages_of
from blockpredict.stages.file_export import FileExport


def files_to_replace(plan: Plan, folder: RunFolder, overwrite: bool) -> tuple[str, ...]:
    """Return the files that this run did not write. Refuse them without `overwrite`."""
    exports = (stage for stage in stages_of(plan) if isinstance(stage, FileExport))
    foreign = [s.file for s in exports if os.path.lexists(s.file) and not s.is_intact(folder)]
    if foreign and not overwrite:
        raise OutputError(
            f"{foreign[0]} exists, and is not the file that this run wrote.\n"
            "Move it away, give another output path, or replace it with --overwrite."
        )
    if folders := [file for file in foreign if file.is_dir()]:
        raise OutputError(f"{folders[0]} is a folder. Give the path of a file.")
    return tuple(map(str, foreign))
