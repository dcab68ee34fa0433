"""Outputs in an S3 bucket on loopback."""

from collections import Counter

import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication

from blockpredict.storage.folder import Folder
from tests.outputs.shades import assert_close, shades, unfinish, use


@pytest.fixture
def remote(job, s3):
    use(job, path=f"{s3}/out.zarr/affs")
    job.settings |= {"run_dir": "run", "blocks": {"shape": [12, 16, 32], "retries": 0}}
    job.url = job.settings["output"]["path"]
    return job


def fetch(url):
    folder = Folder(url)
    return folder.open_array(folder.zarr_metadata()["zarr_format"]).read().result()


def keys(url):
    return {key.decode() for key in Folder(url).store.list().result()}


@pytest.mark.parametrize("output", [{}, {"shard": True, "layout": "ome", "levels": 2}], ids=str)
def test_a_run_resumes_and_overwrites(remote, s3, output):
    use(remote, **output)
    array, chunk = (f"{remote.url}/s0", "c/0/0/1/1") if output else (remote.url, "0/0/1/1")
    remote.run()
    assert Folder(f"{s3}/out.zarr").zarr_metadata()["node_type"] == "group"
    unfinish(remote, [3])
    Folder(array).store.write(chunk, b"torn").result()
    assert remote.run().computed == (2 if output else 1)
    assert_close(fetch(array), shades(remote.raw))

    Folder(f"{remote.url}2").store.write("0/0", b"a neighbour").result()
    remote.settings["roi"] = {"offset": [0, 0, 0], "shape": [4, 4, 4], "units": "voxels"}
    assert remote.cli("run", "--serial").code == 2
    remote.run(overwrite=True)
    assert_close(fetch(array), shades(remote.raw[:4, :4, :4]))
    assert chunk not in keys(array)
    assert keys(f"{remote.url}2") == {"0/0"}

    Folder(remote.url).store.delete_range(Folder(remote.url).store.KeyRange()).result()
    remote.run()
    assert_close(fetch(array), shades(remote.raw[:4, :4, :4]))


def answer_with(monkeypatch, status_for):
    serve = DomainDispatcherApplication.__call__

    def faulty(self, request, respond):
        if status := status_for(request["REQUEST_METHOD"], request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        return serve(self, request, respond)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", faulty)


def test_passing_errors_are_retried(remote, monkeypatch):
    remote.settings["blocks"]["shape"] = [12, 30, 40]
    puts = Counter()

    def every_first_put(method, path):
        puts[path] += method == "PUT"
        return "503 Slow Down" if method == "PUT" and puts[path] == 1 else None

    answer_with(monkeypatch, every_first_put)
    remote.run()
    assert_close(fetch(remote.url), shades(remote.raw))
    assert [n for path, n in puts.items() if path.endswith("0/0/0/0")] == [2]


def test_a_bucket_that_refuses_writes_stops_the_run_until_it_is_fixed(remote, monkeypatch):
    with monkeypatch.context() as patch:
        answer_with(patch, lambda method, path: method == "PUT" and "/0/" in path and "403 No")
        reply = remote.cli("run", "--serial")
    assert (reply.code, "permissions" in reply.err) == (1, True)
    assert remote.cli("run", "--serial", "--set", "run_dir=another").code == 2
    remote.run()
    assert_close(fetch(remote.url), shades(remote.raw))


def test_an_absent_bucket_is_refused(remote, s3):
    use(remote, path=f"{s3}-absent/out.zarr")
    reply = remote.cli("run", "--serial")
    assert (reply.code, f"{s3}-absent" in reply.err) == (2, True)
    assert not remote.run_folder.exists()


@pytest.mark.parametrize("target", ["out.zarr/affs", "out.zarr", "out.zarr//affs", "notes"])
def test_overwrite_spares_a_remote_input_and_a_strangers_keys(remote, s3, target):
    remote.run()
    Folder(f"{s3}/notes").store.write("0", b"mine").result()
    before = keys(s3)
    remote.settings |= {"input": f"zarr://{remote.url}", "output": f"{s3}/{target}", "run_dir": "r"}
    assert remote.cli("run", "--serial", "--overwrite").code == 2
    assert keys(s3) == before
