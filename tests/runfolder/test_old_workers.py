import pytest

from blockpredict.errors import BusyError
from blockpredict.machine.devices import Slot
from blockpredict.runfolder import locks
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.round_listing import ListedBatch
from blockpredict.runfolder.stored_plan import read_plan
from blockpredict.worker.open_stages import OpenStages
from tests.jobs import files_in


def test_overwrite_waits_for_a_worker_that_may_still_write(job, monkeypatch):
    monkeypatch.setattr(locks, "_WORKERS_EXIT_SECONDS", 0.1)
    job.run()
    run_id = read_plan(RunFolder(job.run_folder)).run_id
    batch = ListedBatch(
        job=0, run_folder=str(job.run_folder), run_id=run_id, stage="s0", first=0, block_bytes=1
    )
    stages = OpenStages(Slot("cpu", threads=1), print)
    stages.open(batch)
    before = files_in(job.output)
    with pytest.raises(BusyError, match="worker of an earlier run"):
        job.run(overwrite=True)
    assert files_in(job.output) == before
    stages.close_unused()
    job.run(overwrite=True)
    job.assert_exact()
