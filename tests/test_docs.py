"""The manual's examples work, its links lead somewhere, and it stays short."""

import ast
import re
import shlex
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from blockpredict.cli import invoke
from blockpredict.cli.commands import cli
from blockpredict.config.loading import load_config
from blockpredict.tools.demo import write_demo
from tests.many_jobs.examples import jobs_of

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# The tutorials have data and tests of their own.
IN_THE_DEMO = [page for page in PAGES if page.parent.name != "tutorials"]
# These wait for Ctrl-C, a scheduler or a compiler, and have tests of their own.
ONLY_PARSED = {"view", "worker", "tune"}


def name(page):
    return str(page.relative_to(ROOT))


def examples(language, pages=PAGES):
    found = {p: re.findall(rf"(?ms)^```{language}\n(.*?)^```", p.read_text()) for p in pages}
    return [pytest.param(blocks, id=name(page)) for page, blocks in found.items() if blocks]


@pytest.mark.parametrize("blocks", examples("yaml"))
def test_configs_are_valid(blocks):
    least = {"model": {"file": "unet.pt2"}, "input": "raw.zarr", "output": "out.zarr"}
    for block in blocks:
        fragment = YAML(typ="safe").load(block)
        if {"for_each", "steps"} & set(fragment):
            assert jobs_of(fragment).selected
            continue
        if not {"file", "factory"} & set(fragment.get("model", {"file"})):
            fragment["model"] |= least["model"]
        config = least | fragment
        if "segment" in fragment and "model" not in fragment:
            del config["model"]
        assert load_config(config).input


@pytest.mark.slow
@pytest.mark.parametrize("blocks", examples("python", IN_THE_DEMO))
def test_python_runs_in_the_demos_folder(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo(tmp_path / "demo").parent)
    monkeypatch.syspath_prepend(".")
    for block in blocks:
        exec(block, {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("blocks", examples("sh", IN_THE_DEMO))
def test_commands_run_in_the_demos_folder(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo(tmp_path / "demo").parent)
    assert invoke(["run", "cells.yaml", "--serial"]) == 0
    Path("blockpredict-demo").symlink_to(".")  # as seen from the checkout
    for line in re.findall(r"(?m)^blockpredict (.*)", "".join(blocks)):
        command, *arguments = shlex.split(line, comments=True)
        if command in ONLY_PARSED:
            cli.commands[command].make_context(command, arguments)
        else:
            assert invoke([command, *arguments]) == 0, line


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_hand_written_pages_stay_short():
    pages = [page for page in DOCS.rglob("*.md") if page.parent.name != "reference"]
    assert sum(len(page.read_text().split()) for page in pages) <= 16_000


def test_quoted_messages_are_in_the_source():
    """Each is a heading, with `…` for the parts that vary."""
    trees = (ast.parse(file.read_text()) for file in (ROOT / "blockpredict").rglob("*.py"))
    constants = (n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    source = "\n".join(value for value in constants if isinstance(value, str))
    quotes = re.findall(r"(?m)^### (.*)", (DOCS / "guides/troubleshooting.md").read_text())
    assert quotes
    assert [
        part for quote in quotes for part in quote.split("…") if part.strip() not in source
    ] == []
