import pytest

from tests.jobs import Job

pytest_plugins = ["tests.faults", "tests.launchers.fixtures", "tests.quick"]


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
