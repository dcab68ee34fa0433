"""What a worker reports."""

from typing import Literal, Required, TypedDict

ACTIVITIES = ("start-up", "read", "compute", "write", "idle")


class Event(TypedDict, total=False):
    kind: Required[
        Literal[
            "hello",  # job, host
            "ready",  # device
            "alive",
            "taken",  # level, index
            "done",  # level, index, clipped
            "failed",  # level, index, text
            "returned",  # level, index: untouched, or through no fault of its own
            "note",  # text
            "interrupted",  # by a signal, or by the scheduler's silence
            "retired",  # text: this worker can't go on, but others may
            "stop",  # text: no worker can go on
            "bye",
        ]
    ]
    job: str
    host: str
    device: str
    level: int
    index: int
    text: str
    clipped: list[int]  # values of each output that were outside its range
    seconds: dict[str, float]  # so far, by activity
