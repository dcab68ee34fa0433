"""Writing to the terminal. Paths and messages are users' text, so none is read as markup."""

import json
import textwrap
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

_LABEL_WIDTH = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit, and a run must outlive whatever reads its output


def console(stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str | Text, style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(text, style=style)


def say_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Long lines are left to the terminal, so that a path can be copied."""
    for label, text in rows:
        body = textwrap.indent(text, " " * _LABEL_WIDTH).lstrip()
        style = "bold yellow" if label in ("Warning", "Inexact", "Failed", "Damaged") else "bold"
        say(Text.assemble((label.ljust(_LABEL_WIDTH), style), body))


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
