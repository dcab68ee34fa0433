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
    help="Choose jobs by a name of `for_each`, or by `step=NAME`. May be repeated.",
)
_set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY.PATH=VALUE",
    help="Override a key, as in `workers.count=4`, `output.1.dtype=uint8` or `roi=null`, which "
    "removes it. The value is YAML, but paths and the cluster's names are taken as typed. Relative "
    "paths start at the config's folder. May be repeated. Give every command of a job the same.",
)
_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON alone. Errors go to stderr."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="blockpredict")
def cli() -> None:
    """Apply a torch model to a volume too large for memory: exact, resumable and fast.

    Exit codes:

    \b
    0        Success. For `run`, every block is stored.
    1        The run is incomplete, or `verify` found it damaged or out of date.
    2        Refused, with nothing written. The message says what to change.
    128 + N  Signal N came: 130 is Ctrl-C, 143 SIGTERM. Finished blocks are kept.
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

    command = cli.command()(click.argument("config")(_set_option(_only_option(with_jobs))))
    if command.name in _TAKE_OUTPUTS:
        command.epilog = "CONFIG may also be the path of an output."
    return command


@config_command
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace the output, but never an input. An unfinished run of these settings resumes.",
)
@click.option(
    "--serial",
    is_flag=True,
    help="Do the blocks in this process, so that a debugger can stop in the model.",
)
@click.option(
    "--redo",
    multiple=True,
    metavar="changed|mask|Z0:Z1,Y0:Y1,X0:X1",
    help="Do blocks again: those whose input or mask has changed, those whose mask has, or those "
    "that see a region of the input, in its voxels. May be repeated.",
)
def run(jobs: "Jobs", overwrite: bool, serial: bool, redo: tuple[str, ...]) -> None:
    """Predict or segment, or resume.

    It does every block that is not done. After any failure, the same command resumes. It refuses to
    resume with another model, input or settings, and names what has changed.

    After an edit of the input or the mask, `--redo` does the blocks again that saw it, and all that
    was made from them. An edit that it does not cover is still refused. A job that has read the
    output does the redone or repaired blocks again on its next `run`, unasked.

    \b
    blockpredict run config.yaml --redo 120:121,:,:   # section 120 was replaced

    `--redo` always measures again an nnU-Net's box and statistics, and statistics for which workers
    read the whole input. Statistics taken while planning are kept with a region; `changed` takes
    them again if the input may have been edited since the last `run`. A calibration is taken again
    with `changed`, or if statistics change. If any of these then differs, every block of its time
    point is redone.
    """
    from blockpredict.cli.run import show_run
    from blockpredict.jobs.redo import Redo

    if serial:
        set_up_for_tiles()
    show_run(jobs, serial, overwrite, Redo.parse(redo))


@config_command
@_json_option
@click.option("--overwrite", is_flag=True, help="Say what `run --overwrite` would do.")
def plan(jobs: "Jobs", as_json: bool, overwrite: bool) -> None:
    """Say what `run` would do, and write nothing.

    It shows the input's placement, the model's context and step, whether the result is exact, the
    outputs, the blocks and the workers. It reports the same planning errors as `run`.
    """
    from blockpredict.cli.plan import show_plans

    show_plans(jobs, as_json, overwrite)


@config_command
@_json_option
def status(jobs: "Jobs", as_json: bool) -> None:
    """Show a run's progress, and what has changed since.

    It shows counts, failed blocks with their causes, live workers, where their time went, and a
    map. In a large run a character of the map stands for many blocks, and shows the state that
    comes last in the legend, so one failed block is always visible.

    It writes nothing, and exits 0 whatever state the run is in.
    """
    from blockpredict.cli.status import show_statuses

    show_statuses(jobs, as_json)


@config_command
def worker(jobs: "Jobs") -> None:
    """Join a live run, from any machine that sees its files.

    Use it with `workers.launcher: none`, or to add a machine to a run.
    """
    set_up_for_tiles()
    from blockpredict.jobs.stored import Stored
    from blockpredict.scheduler.joining import join

    configs = [job.config for job in jobs.selected]

    def is_complete() -> bool:
        return all(Stored.read(config).looks_complete(config) for config in configs)

    sys.exit(join(jobs.session_folder, configs[0].workers.device, is_complete))


@config_command
def cancel(jobs: "Jobs") -> None:
    """Stop the run and its cluster jobs.

    It works also after the scheduler was killed. `run` resumes.
    """
    from blockpredict.cli.terminal import say
    from blockpredict.scheduler.cancelling import cancel_run

    for folder in jobs.session_folders():
        say(cancel_run(folder))


@config_command
@click.option("--no-compile", is_flag=True, help="Skip torch.compile, which takes minutes.")
def tune(jobs: "Jobs", no_compile: bool) -> None:
    """Time real tiles on this device, in each precision.

    Run it on the kind of node that the workers will use. It times a tile from the middle of the ROI
    or mask, with and without `torch.compile`, and writes nothing. Reading and writing are not
    timed. `tf32` is tried only on CUDA, and `int8` only on a CPU. There, a precision that is over
    five times slower on a small tile is dropped.

    Each row gives output voxels per second, peak memory (the GPU's, or else the whole process's),
    and the largest and mean error against float32, inside the mask. "Labels changed" is the share
    whose class differs, or else that lie on the other side of 0.5 (of 0, for signed values).

    For a net that `statistics: fixed` makes local, it then gives that speed and its change against
    `tile`. The speed is the tile's, raised by the arithmetic that the planned sweep saves.

    Last come the disk space, from how the tile compresses, and the device-hours and config lines
    for the fastest 32-bit setting. A lower precision follows if it is faster and its mean error is
    within 0.5% of the values' range. bfloat16 rounds more than float16, so it is chosen only if it
    is over 1.1 times as fast.
    """
    set_up_for_tiles()
    from blockpredict.cli.tune import show_tunings

    show_tunings(jobs, with_compile=not no_compile)


@config_command
@click.option(
    "--all",
    "every_block",
    is_flag=True,
    help="Also check the checksum of every block of every level. This finds any deleted, truncated "
    "or altered chunk. A deleted chunk of a local output is found without it.",
)
@click.option(
    "--repair",
    is_flag=True,
    help="Mark damaged blocks, and the pyramid above them, as not done, for `run` to redo. It "
    "covers those that an earlier `verify` found, and is refused while the run is live.",
)
@click.option(
    "--sample",
    metavar="N",
    type=click.IntRange(min=0),
    default=4,
    show_default=True,
    help="How many blocks to recompute. With 0 and `--all`, the model is not loaded.",
)
def verify(jobs: "Jobs", every_block: bool, repair: bool, sample: int) -> None:
    """Check stored blocks against the model or the input.

    It recomputes a random sample of done blocks, and compares them with what is stored and with
    their checksums. It exits 0 only if the run is complete, up to date and undamaged, so 1 after a
    repair. It lists the damaged blocks in the run folder.

    An exact model runs on other tiles than the workers used, so a seam would show. The tolerance
    depends on the precision and the dtype, and with `argmax` either of two classes that tie is
    accepted. Of a block with very many blended windows, only a box three windows wide is
    recomputed. For a segmentation, the sample's input is compared with the hash that its fragments
    were made from, and the merge is not repeated. Blocks outside the mask are not checked.

    A job whose input has changed is out of date, not damaged, and is left to `run --redo changed`.
    If the settings or the model have changed, or the model or the input is gone, only `--all`
    works: it checks the checksums, and fails for a change, but not for what is gone.
    """
    from blockpredict.cli.verify import show_verdicts

    if not (sample or every_block):
        raise click.UsageError("--sample 0 checks nothing without --all.")
    sys.exit(0 if show_verdicts(jobs, every_block, repair, sample) else 1)


@config_command
@_json_option
@click.option(
    "--truth",
    metavar="PATH",
    help="The true labels, in any input format. It may hold a `{name}` of `for_each`.",
)
@click.option(
    "--truth-set",
    "keys",
    multiple=True,
    metavar="KEY=VALUE",
    help="Give the truth one of a mask's keys, such as `time=0`. Messages call it `--truth.KEY`.",
)
@click.option(
    "--skeletons",
    metavar="PATH",
    help="An SWC file, or a folder, zip or quoted pattern of them. It may hold a `{name}` too.",
)
@click.option(
    "--skeleton-units",
    "units",
    metavar="voxels|nm|um",
    help="A unit of length, or `voxels` for indices from the input's corner. By default, the "
    "output's units.",
)
def score(jobs: "Jobs", **options: Any) -> None:
    """Compare outputs with true labels or skeletons, and rank the jobs.

    It compares them where they overlap inside the mask, and refuses a job that is incomplete or
    stale. Of many jobs it lists the last steps, best first: by ERL, else by total VOI, or by best
    Dice.

    The truth is placed and turned as a mask is, and each output voxel gets the label under its
    centre. A truth with no voxel size must have the shape of the input or of the output.

    Each SWC file is one neuron; in a sole file, each tree is. Nodes outside the output or the mask
    are left out, which may cut a tree in pieces. Commas, titles, further columns, ids such as
    `1.0`, any order of nodes, gzip and Janelia's `# OFFSET` are understood.
    """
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
    help="The picture to write. It may not replace or lie inside an input or mask.",
)
@click.option(
    "--at",
    metavar="Z,Y,X",
    callback=_voxel,
    help="A voxel of the first input. By default, the middle of the ROI or the mask.",
)
def preview(jobs: "Jobs", picture: Path, at: list[int] | None) -> None:
    """Compute a small region, and draw it beside its input.

    It computes an xy section of up to 256 by 256 voxels and, for 3D data, an xz strip, at the first
    time point. Inputs are drawn as the model is fed them, and outputs before rounding or argmax.
    The histograms and ranges cover those two sections, without masked voxels. It draws the first 4
    channels of an input and the first 16 of an output; choose others with `channels`.

    A segmentation is drawn as outlines over the raw data: at its threshold, and one below and
    above. If the model before it has not run, or is out of date, that is computed for the box. With
    `statistics: fixed`, a further panel shows how far each output is from that of `tile`.

    Like `verify`, it runs the model in its own process, without `compile`. If the workers are on a
    cluster, it uses this machine's GPU if there is one, and otherwise its CPU.
    """
    from blockpredict.cli.preview import show_previews

    show_previews(jobs, picture, at)


@config_command
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(1, 65535),
    help="On loopback, for an ssh tunnel. By default, any free one.",
)
@click.option(
    "--layer",
    "paths",
    multiple=True,
    metavar="PATH",
    help="Also show this volume; as labels if it has integers of 32 bits or more. May be repeated.",
)
def view(jobs: "Jobs", port: int | None, paths: tuple[str, ...]) -> None:
    """Serve inputs, mask and outputs to neuroglancer, until Ctrl-C.

    It listens on 127.0.0.1 only. It needs the `view` extra, and not the model. Start it before,
    during or after a run: new blocks appear within about five seconds.

    Zooming out reads the levels of an OME-Zarr input, and those of an output that were complete
    when its layer appeared. Without levels, it averages up to 64 voxels for each one shown, so a
    large volume is slow to see whole.
    """
    import_extra("neuroglancer", "view")
    from blockpredict.cli.view import show_view

    sys.exit(show_view(jobs, port, paths))


@cli.command()
@click.argument("words", metavar="[neurons|cells|scan] [DIR]", nargs=-1)
@_set_option
def demo(words: tuple[str, ...], overrides: tuple[str, ...]) -> None:
    """Write a tutorial's data, net and config, or run a small example.

    With a tutorial's name, it writes synthetic data with its true labels, a trained net and
    config.yaml to DIR, by default demo-NAME, and runs nothing.

    With no name, it writes a volume of cells, a U-Net and two configs to DIR, by default
    blockpredict-demo. It runs config.yaml, which predicts boundaries. With the `segment` extra, it
    then runs and scores cells.yaml, whose second step segments them.

    A second call keeps the files that you have edited.
    """
    from blockpredict.cli.demo import show_demo

    show_demo(words, overrides)


@cli.command()
@click.argument("model")
@click.argument("input")
@click.option(
    "--weights",
    multiple=True,
    metavar="PATH",
    help="The checkpoint, if MODEL is a class. Repeat it for an ensemble.",
)
@click.option(
    "-o",
    "--output",
    "path",
    metavar="YAML",
    type=Path,
    default="config.yaml",
    show_default=True,
    help="The config to write.",
)
@_set_option
def init(path: Path, **given: Any) -> None:
    """Write a first config for a model and an input.

    MODEL is what `model.file` takes, or a class or function as `file.py:name`. INPUT is what
    `input.path` takes, or a container of arrays.

    \b
    blockpredict init unet.pt2 raw.tif
    blockpredict init unet.py:UNet raw.zarr --weights best.pt

    It plans the job, so the config runs as it is. Its guesses that only you can confirm, such as
    the normalisation, are marked DECIDE. A Cellpose model gets a second step, for the cells.
    The config points editors to `blockpredict.schema.json` beside it. No file is ever replaced.
    """
    from blockpredict.cli.init import show_init

    show_init(path, **given)


@cli.command()
def schema() -> None:
    """Print the JSON Schema of a config, for editors.

    With it, an editor completes keys, describes them and marks wrong ones. Save it beside a config,
    and name it in the config's first line, as `init` does. VS Code needs its YAML extension.

    \b
    # yaml-language-server: $schema=./blockpredict.schema.json
    """
    from blockpredict.cli.terminal import say_json
    from blockpredict.config.json_schema import json_schema

    say_json(json_schema())
