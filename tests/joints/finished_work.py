"""Tells from the outputs' files alone whether finished blocks were written again."""

import contextlib

import numpy as np

from tests.joints.project import signature


class FinishedWork:
    """The file of each block of a job that was once complete, which no command may touch.

    An edit makes some of them outdated. Those may go once the user has asked for that.
    """

    def __init__(self, project):
        self._project = project
        self._kept = {}  # file: (job, box, signature)
        self._outdated = set()

    def signatures(self, job):
        return {file: self._signature(file) for file in self._project.chunks(job)}

    def keep(self, job):
        for file, box in self._project.chunks(job).items():
            self._kept[file] = job, box, self._signature(file)
            self._outdated.discard(file)

    def outdate(self, jobs, corner=None):
        """Note an edit of 2³ voxels at `corner`, or of all that the jobs read."""
        reach = len(self._project.steps)  # each has a context of 1, by which a mask also grows
        segment = self._project.last.get("segment", {})
        reach += max(segment.get("tile", [0])) + segment.get("context", 0)
        for file, (job, (begin, end), _) in self._kept.items():
            is_local = corner and all(each.predicts for each in (job, *job.earlier))
            is_far = is_local and np.any((end + reach <= corner) | (begin - reach - 2 >= corner))
            if job in jobs and not is_far:
                self._outdated.add(file)
        self.give_up_outdated([job for job in jobs if job.sources])  # these follow unasked

    def give_up_outdated(self, jobs):
        for file in self._outdated & self._kept.keys():
            if self._kept[file][0] in jobs:
                del self._kept[file]

    def forget_deleted(self):
        self._kept = {file: each for file, each in self._kept.items() if self._signature(file)}

    @contextlib.contextmanager
    def moving(self):
        yield
        for file, (job, box, _) in self._kept.items():
            self._kept[file] = job, box, self._signature(file)

    def check_kept(self):
        lost = [file for file, (*_, was) in self._kept.items() if self._signature(file) != was]
        assert not lost, "finished blocks were written again"

    def check_only_rest_was_done(self, signatures, status):
        """Check that a resume wrote no more blocks than `status` had shown as left."""
        for job, fields in status.items():
            if fields["started"] and not fields.get("stale"):
                lefts = {s["name"]: s["total"] - s["done"] - s["masked"] for s in fields["stages"]}
                left = lefts.pop("zeros-s0", 0) + max(lefts.values())
                written = self.signatures(job).items() - signatures[job].items()
                assert len(written) <= left, f"{job}: {fields}"

    def _signature(self, file):
        return signature(self._project.folder / file)
