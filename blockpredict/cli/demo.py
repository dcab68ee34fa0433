"""`demo`: writes a tutorial's files, or writes an example and runs it."""

import difflib
import shlex
from pathlib import Path

import click

from blockpredict.cli.run import show_run
from blockpredict.cli.score import show_scores
from blockpredict.cli.terminal import say
from blockpredict.errors import RefusedError
from blockpredict.jobs.expanding import load_jobs
from blockpredict.tools.demo import TUTORIALS, write_demo


def show_demo(words: tuple[str, ...], overrides: tuple[str, ...]) -> None:
    """`words` are a tutorial's name, a folder, both or neither."""
    name, folders = (words[0], words[1:]) if words and words[0] in TUTORIALS else (None, words)
    is_misspelt = words and not name and difflib.get_close_matches(words[0], TUTORIALS, cutoff=0.8)
    if len(folders) > 1 or (is_misspelt and not Path(words[0]).exists()):
        raise click.UsageError(
            f"Give one of {', '.join(TUTORIALS)}, and at most one folder. For the plain demo in a "
            "folder with a similar name, give its full path."
        )
    if not name:
        _run_plain(Path(*folders or ["blockpredict-demo"]), overrides)
        return
    if overrides:
        raise click.UsageError(f"`demo {name}` runs nothing. Give --set to `run`.")
    folder = write_demo(Path(*folders or [f"demo-{name}"]), name).parent
    files = sorted(path.name for path in folder.glob("[!.]*"))
    say(f"{folder} holds {', '.join(files)}. Next:")
    say(f"  cd {shlex.quote(str(folder))}\n  blockpredict run config.yaml")


def _run_plain(folder: Path, overrides: tuple[str, ...]) -> None:
    config = write_demo(folder)
    show_run(load_jobs(config, overrides))
    chain = config.with_name("cells.yaml")
    say(f"\nThe next step of {chain} turns the boundaries into cells.")
    try:
        workers = [each for each in overrides if each.startswith("workers")]
        cells = load_jobs(chain, workers, ["step=cells"])
        show_run(cells, serial=not workers)  # it takes less time than a worker does to start
        show_scores(cells, str(config.with_name("cells.zarr") / "cells"))
    except RefusedError as error:  # config.yaml or --set may have changed the prediction
        say(f"It is skipped: {error}", style="yellow")
    say(f"\nCopy {config} for a job of your own. To see the result:")
    say(f"  blockpredict preview {shlex.quote(str(chain))} -o preview.png")
    say(f"For a tutorial's files: blockpredict demo {'|'.join(TUTORIALS)}")
