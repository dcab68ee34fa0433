"""Remembering which way of doing some work was chosen: on this machine, and with a run.

Algorithms round differently. So a run keeps the first choice that any of its workers makes for a
kind of GPU, and all of them follow that.
"""

import contextlib
import fcntl
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from pathlib import Path

import platformdirs
import torch
import xxhash

run_choices = ContextVar[Path | None]("run_choices", default=None)  # the current run's file


@contextlib.contextmanager
def keeping_choices_in(file: Path) -> Iterator[None]:
    """Follow the choices in a run's file, and add new ones to it."""
    token = run_choices.set(file)
    try:
        yield
    finally:
        run_choices.reset(token)


def fastest(
    work: str, device: torch.device, names: Collection[str], cost: Callable[[str], float]
) -> str:
    """Return the name with the least `cost`, or the one chosen before for this work and device."""
    key = (work, sorted(names), torch.cuda.get_device_name(device))

    def on_this_machine() -> str:
        with contextlib.suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
        own = (key, torch.__version__)
        return _first_choice(
            cache_folder() / "choices.txt", own, names, lambda: min(names, key=cost)
        )

    file = run_choices.get()
    return _first_choice(file, key, names, on_this_machine) if file else on_this_machine()


def cache_folder() -> Path:
    return platformdirs.user_cache_path("blockpredict") / "kernels"


def _first_choice(
    file: Path, key: object, names: Collection[str], choose: Callable[[], str]
) -> str:
    """Return the first name in a file for a key. If it has none, add the one from `choose`.

    A file that is read-only or damaged only costs another choice.
    """
    prefix = f"{xxhash.xxh3_64_hexdigest(repr(key).encode())} "

    def stored() -> str | None:
        with contextlib.suppress(OSError):
            for line in file.read_text(errors="replace").splitlines():
                if line.startswith(prefix) and line.removeprefix(prefix) in names:
                    return line.removeprefix(prefix)
        return None

    if name := stored():
        return name
    name = choose()
    with contextlib.suppress(OSError), file.open("a") as lines:
        with contextlib.suppress(OSError):  # NFS needs the lock to append. Some others have none.
            fcntl.lockf(lines, fcntl.LOCK_EX)
        lines.write(f"\n{prefix}{name}")  # on a new line, even after one that was cut off
    return stored() or name
