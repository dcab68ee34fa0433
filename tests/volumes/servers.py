"""S3 and HTTP servers on loopback. To use a fixture elsewhere, import it into a conftest.py."""

import logging
import os
import threading
import uuid
from collections import Counter
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

LOOPBACK = "127.0.0.1"


def forget_the_outside(monkeypatch):
    """No real credential, endpoint or proxy, and no search for a cloud's metadata service."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@pytest.fixture
def s3(monkeypatch):
    """The `s3://` URL of an empty bucket, which this process and its children can use."""
    forget_the_outside(monkeypatch)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address=LOOPBACK, port=0, verbose=False)
    server.start()
    try:
        port = server.get_host_and_port()[1]
        for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            monkeypatch.setenv(name, f"http://{LOOPBACK}:{port}")
        # moto keeps its buckets for the life of the process, whichever server made them.
        bucket = f"bucket-{uuid.uuid4().hex[:12]}"
        connection = HTTPConnection(LOOPBACK, port)
        connection.request("PUT", f"/{bucket}")
        assert connection.getresponse().status == 200
        connection.close()
        yield f"s3://{bucket}"
    finally:
        server.stop()


class FileServer(ThreadingHTTPServer):
    """Serves `root`. `fault(path, attempt)` may give a status, "drop" or "cut" instead."""

    request_queue_size = 128

    def __init__(self, root):
        super().__init__((LOOPBACK, 0), _Handler)
        self.root = root
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self.requests = Counter()
        self.queries = set()
        self.fault = lambda path, attempt: None
        self.absent = 404


class _Handler(BaseHTTPRequestHandler):
    """Serves files and byte ranges, with the faults that its server asks for."""

    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        path = unquote(address.path).lstrip("/")
        server.requests[path] += 1
        server.queries.add(address.query)
        fault, file = server.fault(path, server.requests[path]), server.root / path
        if fault == "drop":
            return
        if isinstance(fault, int) or not file.is_file():
            self.send_error(fault if isinstance(fault, int) else server.absent)
            return
        data = file.read_bytes()
        if wanted := self.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            begin = int(first) if first else len(data) - int(last)
            end = int(last) + 1 if first and last else len(data)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {begin}-{end - 1}/{len(data)}")
            data = data[begin:end]
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def log_message(self, *args):
        pass


@pytest.fixture
def http(tmp_path, monkeypatch):
    """A `FileServer` of the test's `tmp_path`."""
    forget_the_outside(monkeypatch)
    with FileServer(tmp_path) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
