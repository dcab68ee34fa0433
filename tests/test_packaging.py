"""Installed outside the checkout, from a wheel and from a git URL, it runs the tutorials."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from blockpredict.cli.commands import cli
from blockpredict.tools.demo import TUTORIALS

ROOT = Path(__file__).parent.parent
NUMBER = r"(\d+(?:\.\d+)?)"  # another CPU may round it otherwise
pytestmark = pytest.mark.slow


def call(*line, **options):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    done = subprocess.run(line, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow_tutorial(name, programs, folder):
    """Run a page's commands in a shell, and compare its config and output with the real ones."""
    page = (ROOT / f"docs/tutorials/{name}.md").read_text()

    def quoted(language):
        return "".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page))

    script = [f"PATH={shlex.quote(str(programs))}:$PATH"]
    for line in quoted("sh").splitlines():
        if extras := re.fullmatch(r'pip install "\.\[(.*)\]"', line):
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(extras[1].split(",")) <= set(project["optional-dependencies"])
        elif line.startswith("blockpredict view"):  # it waits for Ctrl-C
            cli.commands["view"].make_context("view", shlex.split(line)[2:])
        else:
            script.append(line)
    printed = call("bash", "-ec", "\n".join(script), cwd=folder)

    assert quoted("yaml") == (folder / f"demo-{name}/config.yaml").read_text()
    assert (folder / f"demo-{name}/preview.png").is_file() and "Warning" not in printed
    for line in quoted("text").splitlines():
        words = map(re.escape, re.split(NUMBER, line)[::2])
        figures = pytest.approx(list(map(float, re.findall(NUMBER, line))), rel=0.03, abs=0.02)
        found = re.finditer(f"(?m)^{NUMBER.join(words)}$", printed)
        assert any(list(map(float, each.groups())) == figures for each in found), printed


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    for name in ("blockpredict", "workers"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_tutorials(tmp_path, source, origin):
    # The new environment borrows this one's libraries, but not its editable blockpredict.
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    libraries = [entry for entry in sys.path if Path(entry).name == "site-packages"]
    (packages / "borrowed.pth").write_text("\n".join([sysconfig.get_path("purelib"), *libraries]))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    if origin == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
        (target,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], [*author, "commit", "--message=All"]):
            call("git", *step, cwd=source)
        target = f"git+{source.as_uri()}"
    call(
        home / "bin/python",
        "-m",
        "pip",
        "install",
        "--ignore-installed",
        *offline,
        target,
        cwd=home,
    )
    shutil.rmtree(source)

    for name in TUTORIALS:
        follow_tutorial(name, home / "bin", tmp_path)

    assert {entry.name for entry in packages.iterdir() if not entry.suffix} == {"blockpredict"}
    templates = "import blockpredict.workers as w; print(w.__file__)"
    installed = Path(call(home / "bin/python", "-c", templates, cwd=home).strip())
    assert packages in installed.parents and installed.with_name("slurm.sh").is_file()
    for folder in (ROOT / "blockpredict").rglob("__init__.py"):
        assert (packages / folder.relative_to(ROOT)).is_file()
