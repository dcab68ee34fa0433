import os
from collections.abc import Callable
from pathlib import Path
from shlex import quote

import pytest

from tests.launchers.fixtures import install_program


@pytest.fixture
def reply(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[..., None]:
    """Put a program on PATH that always gives one reply."""
    monkeypatch.setenv("PATH", str(tmp_path / "replies"), prepend=os.pathsep)

    def install(program: str, stdout: str = "", stderr: str = "", exit_code: int = 0) -> None:
        body = f"printf %s {quote(stdout)}; printf %s {quote(stderr)} >&2; exit {exit_code}"
        install_program(tmp_path / "replies", program, body)

    return install
