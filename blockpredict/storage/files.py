"""Writing files so that a kill or a crash leaves no part of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from blockpredict.errors import StopRunError


def replace_file(path: Path, content: bytes, private: bool = False, durable: bool = False) -> None:
    """Write a file so that readers see the old one or the new one, never a part."""
    with replacing(path, private, durable) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, private: bool = False, durable: bool = False) -> Iterator[BinaryIO]:
    """Do the same for content that is written piece by piece."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(draft, flags, 0o600 if private else 0o666), "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_durably(path: Path, content: bytes) -> None:
    """Add to a file that only this process writes, and sync it."""
    with stopping_if_unwritable():
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def stopping_if_unwritable() -> Iterator[None]:
    """Stop the run if a write to its folder fails: every other block would fail too."""
    try:
        yield
    except OSError as error:
        raise StopRunError(
            f"Can't write to the run folder: {error}\nFree some space or fix the permissions."
        ) from error


def sync(path: Path) -> None:
    """Make a file durable, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
