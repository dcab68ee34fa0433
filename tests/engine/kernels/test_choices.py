"""Keeping the chosen algorithms, on a machine and with a run."""

import pytest
import torch

from blockpredict.engine.kernels import choices
from blockpredict.engine.kernels.choices import fastest, keeping_choices_in

GPU, NAMES = torch.device("cuda"), ["long", "a"]


@pytest.fixture
def move_to(monkeypatch, tmp_path):
    """Return a function that gives this process another cache, as on another machine."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "one")
    return lambda name: monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path / name)


def longest(name):
    return -len(name)


def test_a_damaged_or_unusable_cache_only_costs_a_timing(move_to, tmp_path):
    move_to("cache")
    assert [fastest("work", GPU, NAMES, cost) for cost in (len, longest)] == ["a", "a"]
    (tmp_path / "cache/choices.txt").write_bytes(b"\xff")
    assert [fastest("work", GPU, NAMES, cost) for cost in (longest, len)] == ["long", "long"]
    move_to("cache/choices.txt/below a file")
    assert fastest("work", GPU, NAMES, len) == "a"


def test_of_two_workers_that_time_at_once_the_first_to_finish_decides(move_to, tmp_path):
    def while_another_finishes(name):
        move_to("other")
        assert fastest("work", GPU, NAMES, len) == "a"
        return longest(name)

    move_to("one")
    with keeping_choices_in(tmp_path / "run.txt"):
        assert fastest("work", GPU, NAMES, while_another_finishes) == "a"


def test_each_kind_of_device_has_its_own_choice(move_to, monkeypatch, tmp_path):
    move_to("cache")
    with keeping_choices_in(tmp_path / "run.txt"):
        assert fastest("work", GPU, NAMES, len) == "a"
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "another")
        assert fastest("work", GPU, NAMES, longest) == "long"
