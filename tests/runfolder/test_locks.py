"""One scheduler at a time, on a file system that has no `flock`."""

import errno
import fcntl
import os

import h5py
import pytest

from blockpredict.config.loading import load_config
from blockpredict.errors import BusyError
from blockpredict.runfolder import lease
from blockpredict.runfolder.folder import Session
from blockpredict.runfolder.locks import holding_locks, refuse_if_locked

LOCK = ".blockpredict.lock"


@pytest.fixture(autouse=True)
def no_flock(request, monkeypatch):
    number = getattr(request, "param", errno.ENOLCK)

    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(lease, "_SETTLE_SECONDS", 0)


def holder(**changes):
    return Session.of_this_process("a", "none").model_copy(update=changes).model_dump_json()


@pytest.mark.parametrize("no_flock", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP], indirect=True)
def test_a_second_scheduler_is_kept_out_until_the_first_ends(job):
    other = load_config(job.config, [f"run_dir={job.folder}/another"])
    with holding_locks(load_config(job.config)):
        with pytest.raises(BusyError):
            refuse_if_locked(other)
        with pytest.raises(BusyError), holding_locks(other):
            pass
    with holding_locks(other):
        pass


@pytest.mark.parametrize("dead", [{"process_age": -9.0}, {"host": "login2"}])
def test_a_run_takes_over_from_a_dead_holder(job, monkeypatch, dead):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.3)
    job.output.mkdir(parents=True)
    (job.output / LOCK).write_text(holder(**dead))
    job.run()
    job.assert_exact()


def test_an_hdf5_input_is_read_without_its_lock(job, monkeypatch):
    with h5py.File(job.folder / "raw.h5", "w") as file:
        file["raw"] = job.raw
    job.settings["input"]["path"] = str(job.folder / "raw.h5/raw")
    really_open = h5py.File.__init__

    def open_or_refuse(file, name, *arguments, locking=None, **options):
        if isinstance(name, str | os.PathLike) and locking is not False:
            raise OSError(errno.ENOLCK, "Unable to synchronously open file (unable to lock file)")
        really_open(file, name, *arguments, locking=locking, **options)

    monkeypatch.setattr(h5py.File, "__init__", open_or_refuse)
    job.run()
    job.assert_exact()


def test_a_holder_on_another_host_counts_while_it_renews(tmp_path, monkeypatch):
    monkeypatch.setattr(Session, "is_here", False)
    with lease.lease(tmp_path / LOCK) as taken:
        assert taken and lease.is_leased(tmp_path / LOCK)
    assert not lease.is_leased(tmp_path / LOCK)


def test_of_two_that_start_together_the_later_writer_keeps_the_lease(tmp_path, monkeypatch):
    file = tmp_path / LOCK
    monkeypatch.setattr(lease.time, "sleep", lambda _: file.write_text(holder()))
    with lease.lease(file) as taken:
        assert not taken
    assert lease.is_leased(file)
