"""Journals stay small, and lose nothing."""

from concurrent.futures import ThreadPoolExecutor

from blockpredict.runfolder import journal
from blockpredict.runfolder.journal import Journal, JournalReader


def done(index, job=0):
    return {"kind": "done", "job": job, "stage": "s0", "index": index, "text": "x" * 250}


def test_a_journal_that_is_read_does_not_grow(tmp_path):
    writer, reader, heard = Journal(tmp_path, "node.example-1"), JournalReader(tmp_path), []
    for index in range(3000):
        writer.write(done(index))
        if index % 500 == 499:
            heard += reader.news()
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 70_000
    assert heard == [("node.example-1", done(index)) for index in range(3000)]


def test_events_of_many_threads_arrive_once_and_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_PART_BYTES", 500)
    writer, reader, heard = Journal(tmp_path, "worker"), JournalReader(tmp_path), []

    def report(job):
        for index in range(200):
            writer.write(done(index, job))

    with ThreadPoolExecutor(4) as pool:
        threads = [pool.submit(report, job) for job in range(4)]
        while not all(thread.done() for thread in threads):
            heard += reader.news()
    heard += reader.news()
    for job in range(4):
        assert [event["index"] for _, event in heard if event["job"] == job] == list(range(200))


def test_a_requeued_worker_is_heard_after_its_first_parts_were_deleted(tmp_path):
    writer, reader = Journal(tmp_path, "worker"), JournalReader(tmp_path)
    for index in range(500):
        writer.write(done(index))
    assert len(list(reader.news())) == 500
    Journal(tmp_path, "worker").write({"kind": "bye"})
    assert list(reader.news()) == [("worker", {"kind": "bye"})]
