"""Keeping the chosen algorithms, on a machine and with a run."""

import numpy as np
import pytest
import torch
from torch import nn

from blockpredict.engine.kernels import choices, timing
from blockpredict.engine.kernels.choices import fastest, keeping_choices_in
from tests.jobs import noise

CPU, NAMES = torch.device("cpu"), ["long", "a"]


@pytest.fixture
def move_to(monkeypatch, tmp_path):
    """Return a function that gives this process another cache, as on another machine."""
    return lambda name: monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path / name)


def longest(name):
    return -len(name)


def test_a_damaged_or_unusable_cache_only_costs_a_timing(move_to, tmp_path):
    move_to("cache")
    assert [fastest("work", CPU, NAMES, cost) for cost in (len, longest)] == ["a", "a"]
    (tmp_path / "cache/choices.txt").write_bytes(b"\xff")
    assert [fastest("work", CPU, NAMES, cost) for cost in (longest, len)] == ["long", "long"]
    move_to("cache/choices.txt/below a file")
    assert fastest("work", CPU, NAMES, len) == "a"


def test_of_two_workers_that_time_at_once_the_first_to_finish_decides(move_to, tmp_path):
    def while_another_finishes(name):
        move_to("other")
        assert fastest("work", CPU, NAMES, len) == "a"
        return longest(name)

    move_to("one")
    with keeping_choices_in(tmp_path / "run.txt"):
        assert fastest("work", CPU, NAMES, while_another_finishes) == "a"


def test_each_kind_of_device_has_its_own_choice(move_to, monkeypatch, tmp_path):
    move_to("cache")
    with keeping_choices_in(tmp_path / "run.txt"):
        assert fastest("work", CPU, NAMES, len) == "a"
        monkeypatch.setattr(choices, "_processor", lambda: "another")
        assert fastest("work", CPU, NAMES, longest) == "long"


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(1, 32, 1), nn.Conv3d(32, 32, 3), nn.Conv3d(32, 2, 1))


def test_a_redone_block_has_the_same_bytes_though_timing_now_differs(job, move_to, monkeypatch):
    job.set_raw(noise((8, 24, 24)))
    job.settings["model"] = {"factory": f"{__file__}:net"}
    job.settings["blocks"]["shape"] = [8, 24, 24]
    results = []
    for number, flags in enumerate([(), ("--redo", ":,:,:"), ("--overwrite",)]):
        move_to(f"cache{number}")
        seconds = iter(range(0, -99, -1) if number else range(99))
        monkeypatch.setattr(timing, "seconds_for", lambda *_, own=seconds: next(own))
        assert job.cli("run", "--serial", *flags).code == 0
        results.append(job.stored())
    np.testing.assert_array_equal(results[1], results[0])
    assert not np.array_equal(results[2], results[0])
