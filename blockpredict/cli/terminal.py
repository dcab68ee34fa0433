"""Terminal output. Paths and messages are users' text, never markup or escape sequences."""

import contextlib
import json
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

_LABEL_WIDTH, _LEAST_WIDTH = 10, 80
_ALARMS = ("Warning", "Inexact", "Failed", "Damaged", "Changed")
# Control characters except tab and newline, and the marks that reverse the direction of text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape each character that a terminal would act on, as in `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class _Console(Console):
    """A rich console that escapes control characters and survives a closed pipe."""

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


def say_aside(text: str) -> None:
    """Print the progress of a long search, apart from the command's answer."""
    say(text, stderr=True)


def stdout_kept_clean() -> contextlib.AbstractContextManager[Any]:
    """Send what a model's own code prints to stderr."""
    return contextlib.redirect_stdout(sys.stderr)


def say_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Print labelled rows. Long lines are not wrapped, so that a path can be copied."""
    for label, text in rows:
        body = textwrap.indent(text, " " * _LABEL_WIDTH).lstrip()
        style = "bold yellow" if label in _ALARMS else "bold"
        say(Text.assemble((f"{label} ".ljust(_LABEL_WIDTH), style), body))


def fitted(rows: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Shorten the paths in the current folder. On a terminal, also wrap long lines at spaces."""
    screen, folder = console(), re.compile(rf"(?<!\S){re.escape(str(Path.cwd()))}/(?=\S)")
    width = max(screen.width, _LEAST_WIDTH) - _LABEL_WIDTH if screen.is_terminal else sys.maxsize

    def wrapped(line: str) -> str:
        tied = re.sub(r"\[[-\d., ]*\]", lambda shape: shape[0].replace(" ", "\xa0"), line)
        parts = textwrap.fill(tied, width, break_long_words=False, break_on_hyphens=False)
        return parts.replace("\xa0", " ") if len(line) > width else line

    for label, text in rows:
        yield label, "\n".join(map(wrapped, folder.sub("", text).split("\n")))


def say_table(rows: Sequence[Sequence[str]], total: Sequence[str] = ()) -> None:
    """Print columns, with the first row and `total` in bold."""
    rows = [*rows, total] if total else rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        say(line, style="bold" if row is rows[0] or row is total else None)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
