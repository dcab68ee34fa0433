import pytest

from tests.jobs import Job

pytest_plugins = ["tests.launchers.fixtures", "tests.quick"]


@pytest.fixture
def job(tmp_path, capsys):
    made = Job(tmp_path, capsys)
    yield made
    made.end_processes()
