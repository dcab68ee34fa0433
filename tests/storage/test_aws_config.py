import pytest

from blockpredict.errors import VolumeError
from blockpredict.storage.kvstores import kvstore_spec
from tests.volumes.servers import forget_the_outside

CONFIG = """
[default]
endpoint_url = http://127.0.0.1:1/
region = lab
[profile service]
endpoint_url = http://127.0.0.1:1
services = own
[services own]
s3 =
  endpoint_url = http://127.0.0.1:2
[profile plugin]
s3 =
  endpoint_url = http://127.0.0.1:3
[profile amazon]
region = eu-west-1
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    forget_the_outside(monkeypatch)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "config").write_text(CONFIG)
    return tmp_path / "config"


@pytest.mark.parametrize(
    ("variables", "port", "region"),
    [
        ({}, 1, "lab"),
        ({"AWS_PROFILE": "service"}, 2, "us-east-1"),
        ({"AWS_PROFILE": "plugin", "AWS_REGION": "mine"}, 3, "mine"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:4"}, 4, "lab"),
        ({"AWS_PROFILE": "amazon"}, None, None),
        ({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, None, None),
    ],
)
def test_the_endpoint_of_a_profile(config, monkeypatch, variables, port, region):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    spec = kvstore_spec("s3://lab/a.zarr")
    assert spec.get("endpoint") == (port and f"http://127.0.0.1:{port}")
    assert spec.get("aws_region") == region


def test_a_damaged_file_is_named_but_not_quoted(config):
    config.write_text("aws_secret_access_key = hunter2")
    with pytest.raises(VolumeError, match="not a valid AWS config") as caught:
        kvstore_spec("s3://lab/a.zarr")
    assert "hunter2" not in str(caught.value)
