"""Writing to the terminal. Paths and messages are users' text, so none is markup or a command."""

import json
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

_LABEL_WIDTH = 10
# Control characters but tab and newline, and the marks that reverse the direction of text.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with each character that a terminal would obey written out, as `\\x1b`."""
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text)


class _Console(Console):
    """Prints only what is `printable`, and outlives its reader."""

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))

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
