"""Tracing in a child process, since native code may end the process at a size it can't take."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

Result = TypeVar("Result")
Announce = Callable[[tuple[int, ...]], None]  # is told the shape of each pass before it runs
_PARENT_CHECK_SECONDS = 0.05


class KilledError(Exception):
    """The model ended the process. The message says how, and at which shape."""


def in_child(trace: Callable[[Announce], Result]) -> Result:
    """Return the result of `trace`, from a fork of this process.

    If it raises there, it is repeated here, so that its error has its cause and traceback.
    """
    reader, writer = Pipe(duplex=False)
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # about threads, of which the child uses none
        _flush()
        child = os.fork()
    if not child:
        _serve(trace, writer, parent)
    writer.close()
    messages = {"shape": ()}
    try:
        with reader, contextlib.suppress(EOFError):
            while messages.keys() == {"shape"}:
                messages |= reader.recv()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if "result" in messages:
        return messages["result"]  # type: ignore[return-value]
    if "raised" in messages:
        return trace(lambda _: None)
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    raise KilledError(f"on an input of shape {list(messages['shape'])} ({how})")


def _serve(trace: Callable[[Announce], object], writer: Connection, parent: int) -> NoReturn:
    def work() -> None:
        try:
            writer.send({"result": trace(lambda shape: writer.send({"shape": shape}))})
        except BaseException:
            writer.send({"raised": True})

    try:
        # On a new thread, OpenMP starts a new pool. It would wait for the parent's threads.
        thread = threading.Thread(target=work)
        thread.start()
        while thread.is_alive() and os.getppid() == parent:  # an orphan would keep the run's locks
            thread.join(_PARENT_CHECK_SECONDS)
        _flush()
    finally:
        os._exit(0)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
