"""What a worker reports."""

from typing import Literal, Required, TypedDict

ACTIVITIES = ("start-up", "read", "compute", "write", "idle")


class Event(TypedDict, total=False):
    """One line of a worker's journal. The comments name the fields that each kind has."""

    kind: Required[
        Literal[
            "hello",  # cluster_job, host
            "ready",  # device
            "alive",
            "taken",  # job, stage, index
            "done",  # job, stage, index, counts
            "failed",  # job, stage, index, text
            "returned",  # job, stage, index: untouched, or through no fault of its own
            "note",  # text
            "interrupted",  # by a signal, or by the scheduler's silence
            "worker failed",  # text: this worker can't go on, but others may
            "unable",  # job, text: this worker can't open this job, but others may
            "stop",  # job, text: no worker can go on with this job
            "bye",
        ]
    ]
    cluster_job: str
    host: str
    device: str
    job: int
    stage: str
    index: int
    text: str
    counts: dict[str, int]  # the stage's counters
    seconds: dict[str, float]  # so far, by activity
