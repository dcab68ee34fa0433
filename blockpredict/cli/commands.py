"""The list of commands, and the options that they share. Each has a module of its name."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import click

COMMANDS = {
    "cancel": "Stop the run and its cluster jobs, also after its scheduler was killed.",
    "demo": "Write a small volume and a trained model, then predict, segment and score.",
    "plan": "Say what `run` would do, and write nothing.",
    "preview": "Compute a small region, and draw it beside its input.",
    "run": "Predict or segment, or resume.",
    "score": "Compare outputs with true labels, and rank the jobs.",
    "status": "Show the progress of a live or stopped run, and what has changed since.",
    "tune": "Time real tiles on this device, in each precision.",
    "verify": "Check stored blocks against the model or the input.",
    "view": "Serve inputs, mask and outputs to neuroglancer, until Ctrl-C.",
    "worker": "Join a live run, from any machine that sees its files.",
}
_TAKE_OUTPUTS = ("status", "view", "verify", "score")  # in place of a config

_only_option = click.option(
    "--only",
    multiple=True,
    metavar="NAME=VALUE",
    help="Choose jobs by a name of for_each, or by step=NAME. May be repeated.",
)
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY.PATH=VALUE",
    help="Override a config key, as in --set workers.count=4. May be repeated.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON alone.")


class _LazyGroup(click.Group):
    """Imports only the command that is called, so that `--help` answers at once."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"blockpredict.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        command.help = COMMANDS[cmd_name]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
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

    return click.command()(click.argument("config")(set_option(_only_option(with_jobs))))
