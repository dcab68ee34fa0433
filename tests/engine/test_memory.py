"""How the budget follows what ran out of memory, and what other programs take or give back."""

from blockpredict.engine.memory import Demand, Memory
from blockpredict.geometry.tiling import MODEST_FOOTPRINT


def test_the_budget_becomes_half_of_what_failed_and_the_user_is_told_once():
    notes = []
    memory = Memory(lambda: 1000, notes.append)
    memory.starting(Demand("tiles of [8]", 600))
    assert (memory.shrink(), memory.voxels) == (True, 300)
    for _ in range(2):
        memory.starting(Demand("tiles of [4]", 300))
    assert notes == ["Tiles of [8] ran out of memory; going on with tiles of [4]."]


def test_nothing_helps_the_smallest_tile():
    memory = Memory(lambda: 100)
    memory.starting(Demand("tiles of [8]", 600, is_least=True))
    assert not memory.shrink()


def test_a_failure_outside_any_pass_is_retried_only_while_passes_are_large():
    memory = Memory(lambda: 4 * MODEST_FOOTPRINT)
    assert [memory.shrink() for _ in range(3)] == [True, True, False]


def test_a_lowered_budget_grows_only_once_another_program_has_left():
    free = [1000]
    memory = Memory(lambda: free[0])
    memory.starting(Demand("tiles", 1000))
    free[0] = 400
    memory.shrink()
    memory.grow()
    assert memory.voxels == 500
    free[0] = 1000
    memory.grow()
    assert memory.voxels == 1000
