"""`pytest --quick`, which `make quick` runs: only the fast tests that need no other process."""

import subprocess

import pytest

_LEFT_OUT_MARKERS = {"slow", "gpu", "slurm"}
# Tests with the `job` fixture take most of the suite's time. These files keep theirs, so that some
# jobs still run from the config to the disk.
_FILES_WITH_QUICK_JOBS = {"test_api.py", "test_resuming.py"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only fast tests that start no process")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    if any(marker.name in _LEFT_OUT_MARKERS for marker in item.iter_markers()):
        return False
    return "job" not in item.fixturenames or item.path.name in _FILES_WITH_QUICK_JOBS


@pytest.fixture(scope="session", autouse=True)
def _skip_tests_that_start_a_process(pytestconfig):
    """Skip a test when it starts a process, so that new tests need no marker."""

    def skip(*args, **kwargs):
        pytest.skip("starts a process; `make test` runs it")

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick"):
            patch.setattr(subprocess.Popen, "__init__", skip)
        yield
