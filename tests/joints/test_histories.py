"""Draws a config and a history of commands, kills and edits, and checks what is promised of each.

JOINT_EXAMPLES=500 runs that many new histories, in place of the few fixed ones.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.jobs import Reply
from tests.joints.features import apply_features, combinations
from tests.joints.finished_work import FinishedWork
from tests.joints.killing import KILLED, kill_points, run_until
from tests.joints.project import SHAPE, Project, chunk_files, files_under, signature

# Each picks from a list that is known only once the history has got there.
picks = st.sampled_from(range(12))
corners = st.tuples(*(st.sampled_from(range(size - 1)) for size in SHAPE))
only = st.none() | picks
kills = st.none() | kill_points


def pick(items, number):
    return list(items)[number % len(items)]


class History(RuleBasedStateMachine):
    """What a user does to one project. Every rule ends in `look`, which checks its state."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(prefix="joints-"))
        self.project = Project(self.root / "project")
        self.work = FinishedWork(self.project)
        self.status = {}
        self.expected = None  # a fresh run's results, until the user changes something
        self.edited, self.reconfigured = set(), set()  # jobs that `run` may refuse for that
        self.set_aside = {}  # the keys of `output` that the config has left out for now
        self.left_behind = []  # the folders that the project was copied from

    @property
    def complete(self):
        return {job for job, fields in self.status.items() if fields["complete"]}

    @property
    def extras(self):
        keys = {*self.project.last["output"], *self.set_aside}
        return sorted(keys & {"table", "graph", "fragments", "meshes"})

    @initialize(features=combinations(), later=st.none() | picks, kill=st.none() | kills)
    def start(self, features, later, kill):
        apply_features(features, self.project)
        if later is not None and self.extras:
            self.toggle(pick(self.extras, later))
        self.project.create()
        self.fresh_results()
        self.look()
        self.run_with(kill=kill)

    @rule(only=only, kill=kills)
    def run(self, only, kill):
        self.run_with(only=only, kill=kill)

    @rule(only=only, kill=kills)
    def overwrite(self, only, kill):
        self.run_with("--overwrite", only=only, kill=kill)

    @rule(what=st.sampled_from(["changed", "mask"]), only=only, kill=kills)
    def redo(self, what, only, kill):
        what = what if "mask" in self.project.top else "changed"
        self.run_with("--redo", what, only=only, kill=kill)

    # Such a run keeps the statistics that it began with, and so differs from a fresh one.
    @precondition(lambda self: "normalize" not in self.project.top["input"])
    @precondition(lambda self: not self.project.is_calibrated)
    @rule(corner=corners, is_edited=st.booleans(), only=only, kill=kills)
    def redo_region(self, corner, is_edited, only, kill):
        was_unedited = not self.edited
        if is_edited:
            self.edit_volume(0, corner)
        self.work.outdate(self.project.jobs, corner)
        region = ",".join(f"{begin}:{begin + 2}" for begin in corner)
        self.run_with("--redo", region, only=only, kill=kill, covers_edits=was_unedited)

    @rule(volume=picks, corner=corners)
    def edit_volume(self, volume, corner):
        path = pick(self.project.volumes, volume)
        values = self.project.volumes[path].copy()
        is_mask = path == self.project.top.get("mask")
        values[-1, :, *(slice(begin, begin + 2) for begin in corner)] ^= 1 if is_mask else 128
        self.project.write_volume(path, values)
        jobs = [job for job in self.project.jobs if is_mask or job.crop == Path(path).parts[1][0]]
        is_local = is_mask or "normalize" not in self.project.top["input"]
        self.work.outdate(jobs, corner if is_local and not self.project.is_calibrated else None)
        self.edited.update(jobs)
        self.expected = None
        self.look()

    @rule(step=picks)
    def change_setting(self, step):
        name = pick(self.project.steps, step)
        segment = self.project.steps[name].get("segment", {})
        if segment.get("method") == "labels":  # it has no key
            output = self.project.steps[name]["output"]
            output["dtype"] = None if output.get("dtype") else "uint16"
        elif segment := segment.get("args", segment):
            segment["threshold"] = 0.45 if segment["threshold"] == 0.5 else 0.5
        else:
            arguments = self.project.steps[name]["model"]["args"]
            arguments["divisor"] = 512 if arguments.get("divisor", 256) == 256 else 256
        self.project.write_config()
        self.reconfigure(job for job in self.project.jobs if job.step == name)

    @precondition(lambda self: self.extras)
    @rule(key=picks)
    def add_or_remove_extra(self, key):
        self.toggle(pick(self.extras, key))
        self.project.write_config()
        self.expected = None
        self.look(still_complete={job for job in self.complete if job.predicts})

    def toggle(self, key):
        output = self.project.last["output"]
        source, target = (output, self.set_aside) if key in output else (self.set_aside, output)
        target[key] = source.pop(key)

    @precondition(lambda self: "replace_sections" in self.project.top["input"])
    @rule()
    def replace_another_section(self):
        sections = self.project.top["input"]["replace_sections"]
        sections[3] = 3 - sections[3]
        self.project.write_config()
        self.work.outdate(self.project.jobs)
        self.edited.update(self.project.jobs)
        self.expected = None
        self.look()

    @precondition(lambda self: any(job.predicts for job in self.project.jobs))
    @rule(seed=st.sampled_from([1, 0]))
    def change_weights(self, seed):
        self.project.write_weights(seed)
        self.reconfigure(job for job in self.project.jobs if job.predicts)

    def reconfigure(self, jobs):
        jobs = self.with_later(jobs)
        self.work.outdate(jobs)
        self.reconfigured.update(jobs)
        self.expected = None
        self.look()

    @precondition(lambda self: self.project.crops == ["a", "b"])
    @rule()
    def add_crop(self):
        self.project.crops.append("c")
        self.project.write_crop("c")
        self.expected = None
        self.look(still_complete=self.complete)

    @rule(as_copy=st.booleans())
    def touch_sources(self, as_copy):
        for file in self.project.source_files():
            if as_copy:
                Path(shutil.copy(file, self.root / "copy")).replace(file)
            else:
                file.touch()
        self.look(still_complete=self.complete)

    @rule(as_copy=st.booleans())
    def move_folder(self, as_copy):
        old = self.project.folder
        with self.work.moving():
            self.project.folder = old.with_name(f"{old.name}-moved")
            (shutil.copytree if as_copy else shutil.move)(old, self.project.folder)
        self.left_behind += [old] * as_copy
        self.look(still_complete=self.complete)

    @rule(job=picks, chunk=picks, of_blocks=st.booleans())
    def delete_chunk(self, job, chunk, of_blocks):
        job = pick(self.project.jobs, job)
        if files := chunk_files(self.project.folder / (job.blocks if of_blocks else job.path)):
            self.delete(job, pick(files, chunk))

    @rule(job=picks, part=picks)
    def delete_output(self, job, part):
        job = pick(self.project.jobs, job)
        parts = {job.path, job.blocks, job.table or job.path, f"{job.blocks}/s1"}
        if not job.predicts:
            parts |= {job.meshes, f"out/{job.crop}-merges.csv", f"out/{job.crop}-fragments.zarr"}
        paths = (self.project.folder / part for part in sorted(parts))
        if paths := [path for path in paths if path.exists()]:
            self.delete(job, pick(paths, part))

    def delete(self, job, path):
        note(f"# deletes {path.relative_to(self.project.folder)}")
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.work.forget_deleted()
        self.look(still_complete=self.complete - self.with_later([job]))

    def teardown(self):
        """However a history ends, doing what `run` advises completes it."""
        try:
            if self.status and not sys.exception():
                reply = self.run_with()
                if reply.code and "--redo changed" in reply.text:
                    reply = self.run_with("--redo", "changed")
                if reply.code and "--overwrite" in reply.text:
                    reply = self.run_with("--overwrite")
                assert reply.code == 0, reply.text
        finally:
            shutil.rmtree(self.root)

    def run_with(self, *options, only=None, kill=None, covers_edits=False):
        """Run, and check the exit code and what was written against what went before."""
        project, before = self.project, self.status
        values = self.chosen_values(only)
        chosen = {job for job in project.jobs if project.is_chosen(job, values)}
        words = ["run", "--serial", *options, *(f"--only={k}={v}" for k, v in values.items())]
        is_blocked = any(job.earlier - chosen - self.complete for job in chosen)
        reasons = set() if "--overwrite" in options else set(self.reconfigured)
        if "--overwrite" not in options:  # it won't replace an export unasked, to add a table
            reasons |= {job for job in chosen - self.complete if project.has_only_export(job)}
        if not (covers_edits or {"--overwrite", "changed"} & {*options}):
            reasons |= self.edited
        if "--overwrite" in options:
            kept = self.complete if project.has_many_jobs else set()
            self.work.outdate(self.with_later(chosen - kept))
        if options:
            self.work.give_up_outdated(chosen)
        stored = {job: self.work.signatures(job) for job in project.jobs}

        sources = self.source_signatures()
        reply = self.killed(kill, words) if kill else project.command(*words)
        note(f"# {' '.join(words)}: exit {reply.code}\n{reply.text}")
        assert self.source_signatures() == sources

        if reply.code not in (0, KILLED):
            assert is_blocked or reasons & chosen, "nothing stood in the way"
            assert not chosen <= self.complete, "status called it complete"
        if reply.code == KILLED and "--overwrite" in options:  # it may have to be given again
            self.reconfigured.update(chosen)
        if reply.code == 2:
            assert {job: self.work.signatures(job) for job in project.jobs} == stored
        if not options:
            self.work.check_only_rest_was_done(stored, before)
        discarded = self.with_later(chosen) if options else self.with_later(chosen - self.complete)
        self.look(still_complete=self.complete - discarded)
        if reply.code == 0:
            assert chosen <= self.complete, f"exit 0, but status says {self.status}"
        return reply

    def killed(self, point, words):
        log = self.root / "log"
        return Reply(run_until(point, self.project.arguments(*words), log), log.read_text(), "")

    def chosen_values(self, number):
        choices = [{"step": name} for name in self.project.steps if len(self.project.steps) > 1]
        choices += [{"crop": name} for name in self.project.crops if len(self.project.crops) > 1]
        return pick(choices, number) if choices and number is not None else {}

    def with_later(self, jobs):
        jobs = set(jobs)
        return jobs | {job for job in self.project.jobs if job.earlier & jobs}

    def look(self, still_complete=frozenset()):
        """Check that `status` and `verify` agree, and that what they call complete is right."""
        self.work.check_kept()
        sources = self.source_signatures()
        self.status = self.project.status()
        verified = self.project.command("verify", "--all", "--sample", "1")
        assert self.source_signatures() == sources
        assert still_complete <= self.complete, self.status
        is_complete = len(self.complete) == len(self.status)
        assert (verified.code == 0) == is_complete, f"{verified.text}\nstatus says {self.status}"
        for job in self.complete:
            assert job.earlier <= self.complete
            np.testing.assert_equal(self.project.results(job), self.fresh_results()[job], str(job))
            self.work.keep(job)
        self.edited -= self.complete
        self.reconfigured -= self.complete

    def source_signatures(self):
        others = (file for folder in self.left_behind for file in files_under(folder))
        return {file: signature(file) for file in (*self.project.source_files(), *others)}

    def fresh_results(self):
        if self.expected is None:
            fresh = self.project.copy_of_sources(Path(tempfile.mkdtemp(dir=self.root)))
            reply = fresh.command("run", "--serial")
            assert reply.code == 0, reply.text
            self.expected = {job: fresh.results(job) for job in fresh.jobs}
        return self.expected


@pytest.mark.slow
def test_whatever_happens_complete_means_right(monkeypatch):
    # hypothesis mixes in the numbers of imported source, so earlier tests would change the draws.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    examples = int(os.environ.get("JOINT_EXAMPLES", 0))
    chosen = settings(
        max_examples=examples or 12,
        stateful_step_count=8,
        derandomize=not examples,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a history is short already, and shrinking one takes minutes
        report_multiple_bugs=False,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(History, settings=chosen)
