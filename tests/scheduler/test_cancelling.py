"""`cancel` on a run that another user started."""

import errno
import os
from pathlib import Path

import pytest

from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.scheduler import cancelling
from blockpredict.storage.records import write_record


@pytest.fixture
def folder(job, monkeypatch):
    """The run folder of a live scheduler, seen by a user who does not own it."""
    made = RunFolder(job.run_folder)
    made.path.mkdir(parents=True)
    write_record(made.session_file, Session.of_this_process("blockpredict-a", "local"))
    made.server_file.touch()
    monkeypatch.setattr(cancelling.os, "getuid", lambda: os.geteuid() + 1)
    return made


@pytest.mark.parametrize("denied", ["touch", "read_bytes"])
def test_a_closed_run_folder_is_refused_with_its_owner(job, folder, monkeypatch, denied):
    allowed = getattr(Path, denied)

    def deny(path, *arguments, **options):
        if path.parent == folder.path:
            raise PermissionError(errno.EACCES, "Permission denied")
        return allowed(path, *arguments, **options)

    monkeypatch.setattr(Path, denied, deny)
    reply = job.cli("cancel")
    assert reply.code == 2
    assert f"Permission denied. Ask {folder.session_file.owner()}" in " ".join(reply.err.split())


def test_the_record_of_a_colleagues_leftover_jobs_is_kept(job, folder):
    folder.server_file.unlink()
    reply = job.cli("cancel")
    assert (reply.code, "blockpredict-a" in reply.err) == (2, True)
    assert folder.session_file.exists()
