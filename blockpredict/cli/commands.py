"""The commands and their options. Each imports what it needs once it is called."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockpredict.errors import import_extra
from blockpredict.machine.process import set_up_for_tiles

if TYPE_CHECKING:
    from blockpredict.jobs.job import Jobs

_TAKE_OUTPUTS = ("status", "view", "verify", "score")  # in place of a config

_only_option = click.option(
    "--only",
    multiple=True,
    metavar="NAME=VALUE",
    help="Choose jobs by a name of for_each, or by step=NAME. May be repeated.",
)
_set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY.PATH=VALUE",
    help="Override a config key, as in --set workers.count=4. May be repeated.",
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON alone.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="blockpredict")
def cli() -> None:
    """Apply a torch model to a volume too large for memory: exact, resumable and fast.

    Exit codes: 0 complete, 1 incomplete or damaged, 2 refused with nothing written,
    128 + signal when interrupted.
    """


def config_command(function: Callable[..., None]) -> click.Command:
    """Make a command that takes CONFIG, --set and --only, and is called with the loaded `Jobs`."""

    @functools.wraps(function)
    def with_jobs(
        config: str, overrides: tuple[str, ...], only: tuple[str, ...], **options: Any
    ) -> None:
        from blockpredict.jobs.expanding import load_jobs
        from blockpredict.jobs.from_output import config_of_output, is_output
        from blockpredict.jobs.job import Jobs

        if function.__name__ in _TAKE_OUTPUTS and not only and is_output(config):
            function(Jobs.of_one(config_of_output(config, overrides)), **options)
        else:
            function(load_jobs(config, overrides, only), **options)

    return cli.command()(click.argument("config")(_set_option(_only_option(with_jobs))))


@config_command
@click.option("--overwrite", is_flag=True, help="Replace the output, unless this run can resume.")
@click.option("--serial", is_flag=True, help="Run in this process, for a debugger.")
@click.option(
    "--redo",
    multiple=True,
    metavar="changed|mask|Z0:Z1,Y0:Y1,X0:X1",
    help="Do blocks again: those whose input or mask has changed, those whose mask has, or those "
    "that see a region of the input. May be repeated.",
)
def run(jobs: "Jobs", overwrite: bool, serial: bool, redo: tuple[str, ...]) -> None:
    """Predict or segment, or resume."""
    from blockpredict.cli.run import show_run
    from blockpredict.jobs.redo import Redo

    if serial:
        set_up_for_tiles()
    show_run(jobs, serial, overwrite, Redo.parse(redo))


@config_command
@_json_option
@click.option("--overwrite", is_flag=True, help="Say what `run --overwrite` would do.")
def plan(jobs: "Jobs", as_json: bool, overwrite: bool) -> None:
    """Say what `run` would do, and write nothing."""
    from blockpredict.cli.plan import show_plans

    show_plans(jobs, as_json, overwrite)


@config_command
@_json_option
def status(jobs: "Jobs", as_json: bool) -> None:
    """Show a run's progress, and what has changed since."""
    from blockpredict.cli.status import show_statuses

    show_statuses(jobs, as_json)


@config_command
def worker(jobs: "Jobs") -> None:
    """Join a live run, from any machine that sees its files."""
    set_up_for_tiles()
    from blockpredict.jobs.stored import Stored
    from blockpredict.scheduler.joining import join

    configs = [job.config for job in jobs.selected]

    def is_complete() -> bool:
        return all(Stored.read(config).looks_complete(config) for config in configs)

    sys.exit(join(jobs.session_folder, configs[0].workers.device, is_complete))


@config_command
def cancel(jobs: "Jobs") -> None:
    """Stop the run and its cluster jobs, also after its scheduler was killed."""
    from blockpredict.cli.terminal import say
    from blockpredict.scheduler.cancelling import cancel_run

    for folder in jobs.session_folders():
        say(cancel_run(folder))


@config_command
@click.option("--no-compile", is_flag=True, help="Skip torch.compile, which takes minutes.")
def tune(jobs: "Jobs", no_compile: bool) -> None:
    """Time real tiles on this device, in each precision."""
    set_up_for_tiles()
    from blockpredict.cli.tune import show_tunings

    show_tunings(jobs, with_compile=not no_compile)


@config_command
@click.option("--all", "every_block", is_flag=True, help="Also check every block's checksum.")
@click.option("--repair", is_flag=True, help="Mark damaged blocks as not done, for `run` to redo.")
@click.option(
    "--sample",
    type=click.IntRange(min=0),
    default=4,
    show_default=True,
    help="How many blocks to recompute.",
)
def verify(jobs: "Jobs", every_block: bool, repair: bool, sample: int) -> None:
    """Check stored blocks against the model or the input."""
    from blockpredict.cli.verify import show_verdicts

    if not (sample or every_block):
        raise click.UsageError("--sample 0 checks nothing without --all.")
    sys.exit(0 if show_verdicts(jobs, every_block, repair, sample) else 1)


@config_command
@_json_option
@click.option("--truth", metavar="PATH", help="The true labels. It may hold {names} of for_each.")
@click.option(
    "--truth-set",
    "keys",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a key that a message calls --truth.KEY, such as time=0.",
)
@click.option(
    "--skeletons",
    metavar="PATH",
    help="An SWC file, or a folder, zip or quoted pattern of them. It may hold {names} too.",
)
@click.option(
    "--skeleton-units",
    "units",
    metavar="voxels|nm|um",
    help="The units of the skeletons. By default, the output's.",
)
def score(jobs: "Jobs", **options: Any) -> None:
    """Compare outputs with true labels or skeletons, and rank the jobs."""
    from blockpredict.cli.score import show_scores

    show_scores(jobs, **options)


def _voxel(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return [int(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"is {text!r}. Give whole voxels, such as 20,300,400.") from None


@config_command
@click.option(
    "-o",
    "--output",
    "picture",
    metavar="PNG",
    type=Path,
    default="preview.png",
    show_default=True,
    help="The picture to write.",
)
@click.option(
    "--at",
    metavar="Z,Y,X",
    callback=_voxel,
    help="A voxel of the first input. By default, the middle of the ROI or the mask.",
)
def preview(jobs: "Jobs", picture: Path, at: list[int] | None) -> None:
    """Compute a small region, and draw it beside its input."""
    from blockpredict.cli.preview import show_previews

    show_previews(jobs, picture, at)


@config_command
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help="On loopback, for an ssh tunnel. By default, any free one.",
)
@click.option(
    "--layer",
    "paths",
    multiple=True,
    metavar="PATH",
    help="Also show this volume. May be repeated.",
)
def view(jobs: "Jobs", port: int | None, paths: tuple[str, ...]) -> None:
    """Serve inputs, mask and outputs to neuroglancer, until Ctrl-C."""
    import_extra("neuroglancer", "view")
    from blockpredict.cli.view import show_view

    sys.exit(show_view(jobs, port, paths))


@cli.command()
@click.argument("folder", metavar="[DIR]", type=Path, default=Path("blockpredict-demo"))
@_set_option
def demo(folder: Path, overrides: tuple[str, ...]) -> None:
    """Write a small volume and a trained model, then predict, segment and score."""
    from blockpredict.cli.demo import run_demo

    run_demo(folder, overrides)
