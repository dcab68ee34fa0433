"""A Python environment for each peer, since their pins clash, and one for our last release."""

import compileall
import os
import subprocess
import sys
import venv
from importlib.metadata import distribution, version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK_FOLDER = (ROOT / ".bench").resolve()
RELEASE = "02a2584"

_FUNKE = ("funlib.persistence==0.6.0", "funlib.math==0.1", "zarr==2.18.7", "daisy==1.2.3")
_OPENVINO = "openvino==2026.5.1"
REQUIREMENTS = {
    "volara": ("volara-ml==1.1.0", "volara==1.0.2", "gunpowder==1.4.4", *_FUNKE),
    "gunpowder": ("gunpowder==1.4.4", *_FUNKE),
    "dask": ("dask[array]", "zarr==3.1.6", _OPENVINO),
    "monai": ("monai", _OPENVINO),
    "waterz": ("waterz==0.10.1", "scikit-image", "tensorstore", "ml_dtypes!=0.7.0"),
    "cellpose": ("cellpose==3.1.1.2",),
    "nnunetv2": ("nnunetv2==2.8.1",),
}
# MONAI imports every optional library that it finds, in our rows too. Cellpose needs few others.
_WITH_OUR_LIBRARIES = ("monai", "cellpose")


def set_up() -> None:
    """Make the work folder, and let this checkout keep bytecode, as installed packages do."""
    WORK_FOLDER.mkdir(exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for package in ("blockpredict", "workers"):
        compileall.compile_dir(ROOT / package, quiet=1)


def peer_python(peer: str) -> Path:
    """Return the peer's interpreter. Install it first if it is missing or its pins have changed."""
    folder = WORK_FOLDER / "environments" / peer
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    # Everyone gets our release of torch, so that no row wins by newer kernels.
    torch = f"torch=={version('torch').partition('+')[0]}"
    wanted = "\n".join([torch, *REQUIREMENTS[peer]])
    if receipt.exists() and receipt.read_text() == wanted:
        return python
    print(f"Installing {peer} in {folder}", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    if peer in _WITH_OUR_LIBRARIES:
        _lend_libraries(folder)
    # torch first and alone, or a peer's loose range would fetch another, of several GB.
    for packages in ([torch], [torch, *(name for name in REQUIREMENTS[peer] if name != _OPENVINO)]):
        _install(peer, python, *packages)
    if _OPENVINO in REQUIREMENTS[peer]:  # without its telemetry, which would report each import
        _install(peer, python, "--no-deps", _OPENVINO)
    receipt.write_text(wanted)
    return python


def release_python() -> Path:
    """Return an interpreter that has the release, from git, and our own libraries."""
    folder = WORK_FOLDER / "environments" / RELEASE
    python = folder / "bin" / "python"
    if not any(folder.glob("lib/*/site-packages/libraries.pth")):
        print(f"Installing {RELEASE} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        _install(RELEASE, python, "--no-deps", f"git+{ROOT.as_uri()}@{RELEASE}")
        _lend_libraries(folder)  # last, or pip would find blockpredict installed already
    return python


def _lend_libraries(environment: Path) -> None:
    (site,) = environment.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(str(distribution("torch").locate_file("")))


def _install(name: str, python: Path, *arguments: str) -> None:
    command = [python, "-m", "pip", "install", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Installing {name} failed:\n{done.stderr[-2000:]}")
