"""The `demo` command. tests/test_packaging.py runs the tutorials."""

import re
import sys

import pytest

from blockpredict.cli import invoke


@pytest.mark.slow
def test_it_stops_at_the_boundaries_until_numba_is_there(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "numba", None)
        assert invoke(["demo", str(tmp_path)]) == 0
    said = " ".join(" ".join(capsys.readouterr()).split())
    assert "It is skipped" in said and "segment" in said

    assert invoke(["demo", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert "already complete" in said and (tmp_path / "cells.csv").is_file()
    assert sum(map(float, re.search(r"VOI split (\S+) and merge (\S+)", said).groups())) < 0.3


@pytest.mark.parametrize("words", ["neuron", "scan a b", "a b", "scan --set workers.count=2"])
def test_wrong_words_write_nothing(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    assert invoke(["demo", *words.split()]) == 2
    assert not any(tmp_path.iterdir())


def test_a_tutorial_keeps_out_of_anothers_folder(tmp_path):
    assert invoke(["demo", "scan", str(tmp_path)]) == invoke(["demo", "scan", str(tmp_path)]) == 0
    assert invoke(["demo", "cells", str(tmp_path)]) == invoke(["demo", str(tmp_path)]) == 2
