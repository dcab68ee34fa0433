import re
import subprocess
from pathlib import Path

import pytest

from blockpredict.config import WorkersConfig
from blockpredict.config.loading import load_config
from blockpredict.launchers.base import AllocationSpec
from blockpredict.launchers.lsf import LsfLauncher
from blockpredict.launchers.slurm import SlurmLauncher

RECORDED = Path(__file__).parent / "recorded"
LAUNCHERS = {"slurm": SlurmLauncher, "lsf": LsfLauncher}
EVERY_KEY = {
    "cpus": 8,
    "gpus": 2,
    "memory": "32GB",
    "time": "4h",
    "queue": "gpu",
    "account": "my lab",
    "setup": ["module load cuda", 'export SCRATCH="$HOME/scratch"'],
    "prefix": ["apptainer", "exec", "--nv", "my env.sif"],
}
EXTRA_ARGS = {"slurm": ["--constraint=h100|a100"], "lsf": ["-R", "select[h100]"]}

# Like conda's and Lmod's, this file and its function run commands that fail on the way.
PROFILE = """
false
echo "$UNSET_VARIABLE" | grep -q x
module() { false; [ "$2" = cuda ] || return 3; export LOADED=$2; }
"""


def recordable_script(kind: str, **keys) -> str:
    command = ["/env/bin/python", "-m", "blockpredict.workers", "/data/my run"]
    spec = AllocationSpec(
        "blockpredict-1a2b", WorkersConfig(**keys), command, Path("/data/my run/logs")
    )
    return LAUNCHERS[kind](spec).script("job-0")


def run_script(folder: Path, setup: list[str]) -> tuple[int, str]:
    (folder / "profile").write_text(PROFILE)
    command = ["sh", "-c", 'echo "worker with $LOADED"']
    launcher = SlurmLauncher(AllocationSpec("run", WorkersConfig(setup=setup), command, folder))
    (folder / "script").write_text(launcher.script("job"))
    exit_code = subprocess.run(["bash", "script"], cwd=folder).returncode
    return exit_code, (folder / "job.log").read_text()


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_recorded_scripts(kind):
    full = recordable_script(kind, extra_args=EXTRA_ARGS[kind], **EVERY_KEY)
    assert full == (RECORDED / f"{kind}-every-key.sh").read_text()
    assert recordable_script(kind, gpus=0) == (RECORDED / f"{kind}-least.sh").read_text()


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_a_cpu_job_asks_for_a_gpu_only_if_gpus_is_given(kind):
    assert "gpu" not in recordable_script(kind, device="cpu")
    assert recordable_script(kind, device="cpu", gpus=1) == recordable_script(kind)
    assert "gpu" in recordable_script(kind)


def test_overriding_a_loaded_config_does_not_make_gpus_given(job):
    workers = load_config(load_config(job.config), ["workers.launcher=slurm"]).workers
    assert AllocationSpec("run", workers, [], Path()).gpus == 0


@pytest.mark.parametrize(
    ("time", "for_slurm", "for_lsf"),
    [
        ("20s", "--time=1 --signal=B:USR2@6", "-W 1"),
        ("90s", "--time=2 --signal=B:USR2@12", "-W 2 -wa USR2 -wt 1"),
        ("30m", "--time=30 --signal=B:USR2@180", "-W 30 -wa USR2 -wt 3"),
        ("2-00:00:00", "--time=2880 --signal=B:USR2@300", "-W 2880 -wa USR2 -wt 5"),
    ],
)
def test_the_warning_leaves_a_short_job_time_to_work(time, for_slurm, for_lsf):
    assert for_slurm + " " in recordable_script("slurm", time=time)
    assert for_lsf + "\n" in re.sub(r"\\\n# +", "", recordable_script("lsf", time=time))


@pytest.mark.parametrize(
    "setup",
    [
        ["source ./profile", "module load cuda"],
        ["source ./profile && module load cuda  # it's needed"],
        ["source ./profile\nif false; then\n  exit 1\nelse\n  module load cuda\nfi\n"],
        ["false || true", "", "cd /", "name='{{log}}'", "export LOADED=cuda"],
    ],
)
def test_ordinary_setup_lines_work(tmp_path, setup):
    assert run_script(tmp_path, setup) == (0, "worker with cuda\n")


@pytest.mark.parametrize(
    ("line", "exit_code"),
    [
        ("module load nothing", 3),
        ("module load nothing && true", 3),
        ("module load nothing\nmodule load cuda", 3),
        ("no-such-program", 127),
        ("source ./no-such-file", 1),
        ("echo 'unclosed", 2),
    ],
)
def test_a_failing_setup_line_ends_the_job_and_is_named(tmp_path, line, exit_code):
    ended_with, log = run_script(tmp_path, ["source ./profile", line, "true"])
    assert ended_with == exit_code
    assert f"workers.setup failed with exit code {exit_code}: {line}\n" in log
    assert "worker with" not in log


def test_a_line_break_in_a_path_stays_inside_the_comment(tmp_path):
    folder = tmp_path / "a\nexit 9 #"
    folder.mkdir()
    assert run_script(folder, []) == (0, "worker with \n")


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_showing_a_script_needs_no_cluster_and_writes_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    launcher = LAUNCHERS[kind](
        AllocationSpec("run", WorkersConfig(), ["worker"], tmp_path / "logs")
    )
    assert launcher.script("job").endswith("\nexec worker job\n")
    assert list(tmp_path.iterdir()) == []
