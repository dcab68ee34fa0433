"""`init`: writes a first config, and shows it."""

import shlex
from pathlib import Path
from typing import Any

from blockpredict.cli.terminal import say, stdout_kept_clean
from blockpredict.tools.init.draft import MARK
from blockpredict.tools.init.files import write_config


def show_init(path: Path, **given: Any) -> None:
    with stdout_kept_clean():
        text = write_config(path, **given)
    for line in text.splitlines():
        is_comment = line.lstrip().startswith("#")
        say(line, style="bold yellow" if f"# {MARK}" in line else "dim" if is_comment else None)
    decisions = f" Check what is marked {MARK}." * (f"# {MARK}" in text)
    say(f"\nThat is now {path}.{decisions} Then look at a sample, and run it:")
    for command in ("preview", "run"):
        say(f"  blockpredict {command} {shlex.quote(str(path))}")
