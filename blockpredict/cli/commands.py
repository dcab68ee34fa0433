"""The commands."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockpredict.machine.process import set_up_for_tiles

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from blockpredict.config import Config
    from blockpredict.jobs.expanding import Experiment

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
    """Make a command that takes CONFIG, --set and --only, and is called with the loaded jobs."""

    @functools.wraps(function)
    def with_config(
        config: str, overrides: tuple[str, ...], only: tuple[str, ...], **options: Any
    ) -> None:
        from blockpredict.config.export_paths import stored_blocks
        from blockpredict.jobs.expanding import load_jobs

        output = stored_blocks(config) or config
        if (
            function.__name__ in _TAKE_OUTPUTS
            and not only
            and ("://" in output or Path(output).is_dir())
        ):
            from blockpredict.jobs.from_output import config_of_output

            function(config_of_output(output, overrides), **options)
        else:
            function(load_jobs(config, overrides, only), **options)

    return cli.command()(click.argument("config")(_set_option(_only_option(with_config))))


def _is_many(config: "Config | Experiment") -> "TypeIs[Experiment]":
    from blockpredict.jobs.expanding import Experiment

    return isinstance(config, Experiment)


def _one_job(config: "Config | Experiment") -> "Config":
    """Return the config of the one job that --only has left."""
    from blockpredict.scheduler.running import Workbench

    if not _is_many(config):
        return config
    return Workbench(config).config_of(config.entries[0])


def _stdout_kept_clean() -> contextlib.AbstractContextManager[Any]:
    """Send what a model's own code prints to stderr."""
    return contextlib.redirect_stdout(sys.stderr)


@config_command
@click.option("--overwrite", is_flag=True, help="Replace the output, unless this run can resume.")
@click.option("--serial", is_flag=True, help="Run in this process, for a debugger.")
@click.option(
    "--redo",
    multiple=True,
    metavar="Z0:Z1,Y0:Y1,X0:X1|mask",
    help="The input was edited there, or the mask was: do those blocks again. May be repeated.",
)
def run(
    config: "Config | Experiment", overwrite: bool, serial: bool, redo: tuple[str, ...]
) -> None:
    """Predict or segment, or resume."""
    _run(config, overwrite, serial, redo)


def _run(
    config: "Config | Experiment",
    overwrite: bool = False,
    serial: bool = False,
    redo: tuple[str, ...] = (),
) -> None:
    from blockpredict.cli.run_display import RunDisplay
    from blockpredict.jobs.redo import Redo
    from blockpredict.scheduler.scheduler import run_job
    from blockpredict.volumes.sources import Sources

    if serial:
        set_up_for_tiles()
    if _is_many(config):
        from blockpredict.cli.experiment_display import show_run

        show_run(config, serial, overwrite, Redo.parse(redo))
    else:
        run_job(config, Sources(config), RunDisplay(serial), serial, overwrite, Redo.parse(redo))


@config_command
@_json_option
@click.option("--overwrite", is_flag=True, help="Say what `run --overwrite` would do.")
def plan(config: "Config | Experiment", as_json: bool, overwrite: bool) -> None:
    """Say what `run` would do, and write nothing."""
    from blockpredict.cli.plan_display import plan_rows
    from blockpredict.cli.terminal import say, say_json, say_rows
    from blockpredict.jobs.planner import Planner
    from blockpredict.tools.summary import summarize
    from blockpredict.volumes.sources import Sources

    if _is_many(config):
        from blockpredict.cli.experiment_display import show_plans

        show_plans(config, as_json, overwrite)
        return
    with _stdout_kept_clean():
        planner = Planner(config, Sources(config), lambda text: say(text, stderr=True))
        summary = summarize(planner.decide(overwrite))
    if as_json:
        say_json(summary.model_dump(mode="json"))
    else:
        say_rows(plan_rows(summary, in_full=True))


@config_command
@_json_option
def status(config: "Config | Experiment", as_json: bool) -> None:
    """Show the progress of a live or stopped run."""
    from blockpredict.cli.status_display import status_rows
    from blockpredict.cli.terminal import say, say_json, say_rows
    from blockpredict.tools.status import read_status, status_as_json

    if _is_many(config):
        from blockpredict.cli.experiment_display import show_statuses

        show_statuses(config, as_json)
        return
    found = read_status(config)
    if as_json:
        say_json(status_as_json(found))
    elif found:
        say_rows(status_rows(found))
    else:
        say(f"Not started: no run in {config.run_folder} has written {config.output[0].path}.")


@config_command
def worker(config: "Config | Experiment") -> None:
    """Join a live run, from any machine that sees its files."""
    set_up_for_tiles()
    from blockpredict.jobs.stored import Stored
    from blockpredict.scheduler.joining import join

    configs = [entry.config for entry in config.entries] if _is_many(config) else [config]
    folder = config.home if _is_many(config) else config.run_folder
    device = configs[0].workers.device
    sys.exit(join(folder, device, lambda: all(Stored.read(c).is_complete(c) for c in configs)))


@config_command
def cancel(config: "Config | Experiment") -> None:
    """Stop the run and its cluster jobs, also after its scheduler was killed."""
    from blockpredict.cli.terminal import say
    from blockpredict.scheduler.cancelling import cancel_run

    for folder in config.session_folders() if _is_many(config) else [config.run_folder]:
        say(cancel_run(folder))


@config_command
@click.option("--no-compile", is_flag=True, help="Skip torch.compile, which takes minutes.")
def tune(config: "Config | Experiment", no_compile: bool) -> None:
    """Time real tiles on this device, in each precision."""
    set_up_for_tiles()
    from blockpredict.cli.tune_display import show_tuning

    if not _is_many(config):
        show_tuning(config, with_compile=not no_compile)
        return
    from blockpredict.cli.experiment_display import show_tunings

    show_tunings(config, with_compile=not no_compile)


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
def verify(config: "Config | Experiment", every_block: bool, repair: bool, sample: int) -> None:
    """Check stored blocks against the model."""
    from blockpredict.cli.verify_display import show_verification

    if not (sample or every_block):
        raise click.UsageError("--sample 0 checks nothing without --all.")
    if _is_many(config):
        from blockpredict.cli.experiment_display import show_verifications

        sys.exit(0 if show_verifications(config, sample, every_block, repair) else 1)
    sys.exit(0 if show_verification(config, sample, every_block, repair) else 1)


@config_command
@_json_option
@click.option(
    "--truth",
    required=True,
    metavar="PATH",
    help="The true labels. It may hold {names} of for_each.",
)
@click.option(
    "--truth-set",
    "keys",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a key that a message calls --truth.KEY, such as time=0.",
)
def score(config: "Config | Experiment", truth: str, keys: tuple[str, ...], as_json: bool) -> None:
    """Compare outputs with true labels, and rank the jobs."""
    from blockpredict.cli.score_display import show_ranking, show_score

    if _is_many(config):
        show_ranking(config, truth, keys, as_json)
    else:
        show_score(config, truth, keys, as_json)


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
def preview(config: "Config | Experiment", picture: Path, at: list[int] | None) -> None:
    """Predict a small region, and draw it beside its input."""
    from blockpredict.cli.preview_display import show_contact_sheet, show_preview

    if _is_many(config) and len(config.entries) > 1:
        show_contact_sheet(config, picture.expanduser(), at)
    else:
        show_preview(_one_job(config), picture.expanduser(), at)


@config_command
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help="On loopback, for an ssh tunnel. By default, any free one.",
)
@click.option(
    "--layer",
    "layers",
    multiple=True,
    metavar="PATH",
    help="Also show this volume. May be repeated.",
)
def view(config: "Config | Experiment", port: int | None, layers: tuple[str, ...]) -> None:
    """Serve inputs, mask and outputs to neuroglancer, until Ctrl-C."""
    from blockpredict.errors import import_extra

    import_extra("neuroglancer", "view")
    from blockpredict.cli.view_display import show_view

    sys.exit(show_view(config, port, layers))


@cli.command()
@click.argument("folder", metavar="[DIR]", type=Path, default=Path("blockpredict-demo"))
@_set_option
def demo(folder: Path, overrides: tuple[str, ...]) -> None:
    """Write a small volume and a trained model, then predict, segment and score."""
    import shlex

    from blockpredict.cli.score_display import show_ranking
    from blockpredict.cli.terminal import say
    from blockpredict.config.loading import load_config
    from blockpredict.errors import RefusedError
    from blockpredict.jobs.expanding import load_jobs
    from blockpredict.tools.demo import write_demo

    config = write_demo(folder)
    _run(load_config(config, overrides))
    chain = config.with_name("cells.yaml")
    say(f"\nThe next step of {chain} turns the boundaries into cells.")
    try:
        workers = [each for each in overrides if each.startswith("workers")]
        cells = load_jobs(chain, workers, ["step=cells"])
        assert _is_many(cells)
        _run(cells, serial=not workers)  # it takes less time than a worker does to start
        show_ranking(cells, str(config.with_name("cells.zarr") / "cells"), (), as_json=False)
    except RefusedError as error:  # config.yaml or --set may have changed the prediction
        say(f"It is skipped: {error}", style="yellow")
    say(f"\nCopy {config} for a job of your own. To see the result:")
    say(f"  blockpredict preview {shlex.quote(str(chain))} -o preview.png")
