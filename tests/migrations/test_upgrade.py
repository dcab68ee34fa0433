"""An old run folder is read where it lies, and upgraded by the first command that writes."""

import fcntl
import itertools
import json
import os
import shutil

import numpy as np
import pytest

from blockpredict.errors import BusyError
from blockpredict.jobs import migrations
from blockpredict.runfolder.folder import RunFolder
from blockpredict.tasks.task import record_of
from tests.jobs import files_in, write_volume
from tests.migrations.old_runs import STORED, StoredRun, read_zarr

OLD = sorted(folder.name for folder in STORED.glob("version-[12]*"))


@pytest.mark.parametrize("name", OLD)
def test_commands_that_only_read_leave_an_old_folder_as_it_is(tmp_path, name):
    run = StoredRun(tmp_path, name)
    before = files_in(run.folder)
    for command in (["plan"], ["status"], ["status", "--json"]):
        reply = run.cli(*command)
        assert reply.code == 0, reply.text
    reply, is_finished = run.cli("verify", "--all"), "finished" in name
    assert reply.code == (0 if is_finished else 1), reply.text
    why = "by another rule" if name == "version-2-agglomeration" else "No damage was found, but"
    assert is_finished or why in reply.text
    assert files_in(run.folder) == before


def test_a_finished_old_run_is_scored_where_it_lies(tmp_path):
    run = StoredRun(tmp_path, "version-2-finished-agglomeration")
    place = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}
    truth = write_volume(tmp_path / "truth.zarr", read_zarr(run.folder / "out.zarr/cells"), **place)
    before = files_in(run.folder)
    assert run.cli("score", "--truth", truth).code == 0
    assert files_in(run.folder) == before


@pytest.mark.parametrize("version", [1, 2])
def test_status_shows_the_failure_that_an_old_release_reported(tmp_path, version):
    run = StoredRun(tmp_path, f"version-{version}")
    (failure,) = json.loads(run.cli("status", "--json").out)["failures"]
    assert failure["index"] == 3


def test_a_view_follows_a_live_old_run(tmp_path):
    folder = RunFolder(StoredRun(tmp_path, "version-2").folder / "out.zarr/image/.blockpredict")
    plan = migrations.read_plan(folder)
    assert plan == migrations.read_plan(folder)
    assert record_of(plan).done("s0").tolist() == [False, True, True, False]
    next(folder.path.glob("run-*/s0.done")).write_bytes(b"\0\1\1\1")
    assert record_of(migrations.read_plan(folder)).done("s0").tolist() == [False, True, True, True]


def test_a_folder_is_not_upgraded_under_an_old_scheduler(tmp_path):
    run = StoredRun(tmp_path, "version-2")
    before = files_in(run.folder)
    with (run.folder / "out.zarr/image/.blockpredict/.blockpredict.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(BusyError):
            run.run()
    assert files_in(run.folder) == before


class Killed(BaseException):
    pass


def upgrade_until(folder, count, monkeypatch):
    """Let so many changes of files happen, and no other. Return whether the upgrade ended."""
    calls = itertools.count()

    def counted(change):
        def call(*arguments, **options):
            if next(calls) >= count:
                raise Killed
            return change(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("mkdir", "rmdir", "unlink", "replace", "fsync"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            migrations.upgrade(folder)
        except Killed:
            return False
    return True


def what_is_known(folder):
    plan = migrations.read_plan(folder)
    record = record_of(plan.model_copy(update={"state_view": plan.state_view or state_in(folder)}))
    files = [*record.folder.glob("*.entries/[!.]*"), *record.folder.glob("old-*")]
    marks = {name: record.done(name).tolist() for name in record.stages}
    return plan.to_json(), marks, {f.relative_to(record.folder): f.read_bytes() for f in files}


def state_in(folder):
    return str(next(folder.path.glob("run-*")))


@pytest.mark.parametrize("version", [1, 2])
def test_an_upgrade_survives_a_kill_at_any_step(tmp_path, monkeypatch, version):
    source = STORED / f"version-{version}/out.zarr/image/.blockpredict"
    expected, old_files = what_is_known(RunFolder(source)), files_in(source)
    assert expected[1]["s0"] == [False, True, True, False] and expected[2]
    for count in itertools.count():
        folder = RunFolder(shutil.copytree(source, tmp_path / str(count)))
        has_ended = upgrade_until(folder, count, monkeypatch)
        if json.loads(folder.plan_file.read_text())["version"] == version:  # an old release goes on
            for file, content in old_files.items():
                own = folder.path / file.relative_to(source)
                assert own.is_dir() or own.read_bytes().rstrip(b"\0") == content.rstrip(b"\0")
        assert what_is_known(folder) == expected
        migrations.upgrade(folder)
        assert what_is_known(folder) == expected
        assert not [*folder.path.glob("run-*/checksums"), *folder.path.glob("run-*/s0")]
        if has_ended:
            break
    assert count > 10


def test_what_an_old_release_does_after_a_killed_upgrade_counts(tmp_path, monkeypatch):
    run = StoredRun(tmp_path, "version-2")
    folder = RunFolder(run.folder / "out.zarr/image/.blockpredict")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "write_plan", lambda *_: 1 / 0)
        migrations.upgrade(folder)
    next(folder.path.glob("run-*/s0.done")).write_bytes(bytes(4))  # as its `--redo` does
    migrations.upgrade(folder)
    run.delete("**/s0.done")
    assert run.run() == 5


def test_a_late_checksum_of_an_old_worker_is_ignored(tmp_path):
    run = StoredRun(tmp_path, "version-2")
    run.run()
    (late := next(run.folder.glob("**/run-*")) / "checksums").mkdir()
    np.ones(2, np.uint64).tofile(late / "cpu-0.bin")
    assert run.run() == 0
    run.assert_equals_a_fresh_run()
