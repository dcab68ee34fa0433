"""Text from a file is shown, never obeyed."""

import pytest
from rich.table import Table

from blockpredict.cli import invoke
from blockpredict.cli.terminal import console, say, say_rows

HOSTILE = "µm\x1b[2J\x9b1m\u202e"
SHOWN = r"µm\x1b[2J\x9b1m\u202e"


@pytest.mark.parametrize(
    "show",
    [
        say,
        lambda text: say_rows([("Input", text)]),
        lambda text: console().print(Table(text, width=60)),
    ],
)
def test_control_characters_are_written_out(capsys, show):
    show(HOSTILE)
    assert SHOWN in capsys.readouterr().out


def test_so_are_those_in_an_error(tmp_path, capsys):
    (tmp_path / HOSTILE).write_text("model: [")
    assert invoke(["plan", str(tmp_path / HOSTILE)]) == 2
    assert SHOWN in capsys.readouterr().err
