"""`demo`: writes an example, and runs it."""

import shlex
from pathlib import Path

from blockpredict.cli.run import show_run
from blockpredict.cli.score import show_scores
from blockpredict.cli.terminal import say
from blockpredict.errors import RefusedError
from blockpredict.jobs.expanding import load_jobs
from blockpredict.tools.demo import write_demo


def run_demo(folder: Path, overrides: tuple[str, ...]) -> None:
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
