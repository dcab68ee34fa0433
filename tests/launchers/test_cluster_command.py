import pytest

from blockpredict.errors import LauncherError
from blockpredict.launchers.cluster_command import run_cluster_command


def test_a_missing_program_is_named_with_what_to_change(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LauncherError, match=r"Can't run `sbatch`.*\n.*`workers.launcher`"):
        run_cluster_command(["sbatch"])


def test_a_reply_in_another_encoding_is_still_read():
    assert run_cluster_command(["printf", r"caf\351 42"]).stdout.endswith(" 42")
