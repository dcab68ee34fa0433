"""A Python environment for each peer, since their pins clash with ours and with each other's."""

import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

WORK_FOLDER = Path(__file__).resolve().parent.parent / ".bench"

_FUNKE = ("funlib.persistence==0.6.0", "funlib.math==0.1", "zarr==2.18.7", "daisy==1.2.3")
REQUIREMENTS = {
    "volara": ("volara-ml==1.1.0", "volara==1.0.2", "gunpowder==1.4.4", *_FUNKE),
    "gunpowder": ("gunpowder==1.4.4", *_FUNKE),
    "dask": ("dask[array]", "zarr==3.1.6"),
}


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
    # torch first and alone, or a peer's loose range would fetch another, of several GB.
    for packages in ([torch], [torch, *REQUIREMENTS[peer]]):
        command = [python, "-m", "pip", "install", "--quiet", *packages]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"Installing {peer} failed:\n{done.stderr[-2000:]}")
    receipt.write_text(wanted)
    return python
