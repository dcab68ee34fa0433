import gc
from pathlib import Path

import pytest

from tests.jobs import Job

pytest_plugins = ["tests.faults", "tests.launchers.fixtures", "tests.quick"]
_TESTS = Path(__file__).parent
_TRACED_IN_A_CHILD = (_TESTS / "models", _TESTS / "test_api.py")


def pytest_collection_finish(session):
    """Keep the garbage collector away from the many libraries that the tests have imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _trace_without_a_fork(request, monkeypatch):
    """A fork of this large process takes longer than most tests. Those of models still fork."""
    if not any(map(request.path.is_relative_to, _TRACED_IN_A_CHILD)):
        in_child = "blockpredict.models.tracing.geometry.in_child"
        monkeypatch.setattr(in_child, lambda trace: trace(lambda shape: None))


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    """Keep timed choices out of the user's cache, in worker processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def job(tmp_path, capsys):
    made = Job(tmp_path, capsys)
    yield made
    made.end_processes()
