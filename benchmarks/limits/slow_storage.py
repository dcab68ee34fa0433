"""An S3 server on loopback that delays every request."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server


@contextmanager
def slow_bucket(copy_of: Path, delay: float) -> Iterator[str]:
    """Yield the URL of a bucket that holds a copy of the folder."""
    storage = create_backend_app("s3")

    def delayed(*request: Any) -> Any:
        time.sleep(delay)
        return storage(*request)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    settings |= {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "bench",
        "AWS_SECRET_ACCESS_KEY": "bench",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    try:
        with mock.patch.dict(os.environ, settings, clear=True):
            client = boto3.client("s3", endpoint_url=endpoint)
            client.create_bucket(Bucket="bench")
            for file in filter(Path.is_file, copy_of.rglob("*")):
                key = str(file.relative_to(copy_of.parent))
                client.put_object(Bucket="bench", Key=key, Body=file.read_bytes())
            yield "s3://bench"
    finally:
        server.shutdown()
