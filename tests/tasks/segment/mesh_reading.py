"""Reading meshes as neuroglancer's specification says, and in neuroglancer itself."""

import io
import json
import os
import time
import urllib.request

import DracoPy
import neuroglancer
import numpy as np
import tensorstore as ts
from PIL import Image

from blockpredict.storage.folder import Folder
from blockpredict.storage.kvstores import kvstore_spec

_fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def read_meshes(location):
    """Each label's levels. A level is its triangles, as n by 3 by x, y, z in nanometres."""
    folder, found = Folder(str(location)), {}
    info = folder.read_json("info")
    spec = {"driver": "neuroglancer_uint64_sharded", "metadata": info["sharding"]}
    by_hash = ts.KvStore.open(spec | {"base": kvstore_spec(str(location))}, context=folder.context)
    transform, first = (
        np.reshape(info["transform"], (3, 4)),
        16 << info["sharding"]["minishard_bits"],
    )
    for name in filter(lambda name: name.endswith(b".shard"), folder.store.list().result()):
        shard = folder.read(name.decode())
        index, rest = np.frombuffer(shard[:first], "<u8").reshape(-1, 2), shard[first:]
        for begin, end in index:
            labels, gaps, sizes = np.frombuffer(rest[begin:end], "<u8").reshape(3, -1)
            rows = labels.cumsum().tolist(), (gaps + sizes).cumsum() - sizes, sizes
            for label, start, size in zip(*rows, strict=True):
                manifest = by_hash.result().read(label.to_bytes(8, "big")).result().value
                assert manifest == rest[start : start + size]
                levels = _levels(manifest, rest[:start])
                found[label] = [each @ transform[:, :3].T + transform[:, 3] for each in levels]
    return found


def _levels(manifest, before):
    floats, numbers = np.frombuffer(manifest, "<f4"), np.frombuffer(manifest, "<u4").astype(int)
    cell, origin, count = floats[:3], floats[3:6], numbers[6]
    counts, rest = np.split(numbers[7 + 4 * count :], [count])
    tables = [each.reshape(4, -1).T for each in np.split(rest, 4 * counts.cumsum()[:-1])]
    data, levels = io.BytesIO(before[-sum(table[:, 3].sum() for table in tables) :]), []
    for level, table in enumerate(tables):
        places = [tuple(row) for row in table[:, :3]]
        curve = [[n >> bit & 1 for bit in range(20, -1, -1) for n in p[::-1]] for p in places]
        assert curve == sorted(curve)
        assert not level or {*places} == {tuple(row >> 1) for row in tables[level - 1][:, :3]}
        nodes = []
        for *place, size in table:
            mesh = DracoPy.decode(data.read(size))
            triangles = mesh.points[mesh.faces].astype(int)
            assert not level or not ((triangles.min(1) < 2**15) & (triangles.max(1) > 2**15)).any()
            nodes.append(origin + cell * 2**level * (place + triangles / (2**16 - 1)))
        levels.append(np.concatenate(nodes))
    return levels


def is_closed(triangles):
    """Whether each edge is walked as often one way as the other."""
    _, numbers = np.unique(triangles.reshape(-1, 3).round(6), axis=0, return_inverse=True)
    starts = numbers.reshape(-1, 3)
    ends = np.roll(starts, 1, 1)
    return np.array_equal(np.sort(starts << 32 | ends, None), np.sort(ends << 32 | starts, None))


def volume_of(triangles):
    return np.linalg.det(triangles - triangles[0, 0]).sum() / 6


def public_address(url):
    """Let anyone read the mock bucket of the `s3` fixture, and return an `s3://` URL's address."""
    endpoint, path = os.environ["AWS_ENDPOINT_URL"], url.removeprefix("s3://")
    assert endpoint.startswith("http://127.0.0.1:")
    bucket = path.partition("/")[0]
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [rule | {"Resource": f"arn:aws:s3:::{bucket}/*"}],
    }
    request = urllib.request.Request(
        f"{endpoint}/{bucket}?policy",
        json.dumps(policy).encode(),
        {"Content-Type": "application/json"},
        method="PUT",
    )
    _fetch(request).close()
    return f"{endpoint}/{path}"


def assert_browser_shows_mesh(page, address, label):
    """Open the precomputed volume at a loopback address, and wait for a large object's mesh.

    `page` is the fixture of `tests.tools.test_view`. In 3D, nothing but a mesh is drawn.
    """
    with _fetch(f"{address}/info") as reply:
        finest = json.load(reply)["scales"][0]
    neuroglancer.set_server_bind_address("127.0.0.1", 0)
    viewer = neuroglancer.Viewer()
    try:
        with viewer.txn() as state:
            state.layers["objects"] = neuroglancer.SegmentationLayer(
                source=f"precomputed://{address}"
            )
            state.projection_scale = max(finest["size"][:2])
        wait_for_mesh(page, viewer, "objects", label, lambda is_drawn: is_drawn.sum() > 20)
    finally:
        neuroglancer.stop()


def wait_for_mesh(page, viewer, layer, label, is_right):
    """Show one object in 3D, until `is_right` accepts the pixels that it covers."""
    with viewer.config_state.txn() as state:
        state.show_ui_controls = state.show_panel_borders = False
    with viewer.txn(overwrite=True) as state:
        state.layout = neuroglancer.DataPanelLayout("3d", orthographic_projection=True)
        state.show_axis_lines = state.show_default_annotations = state.show_slices = False
        state.layers[layer].segments = [label]
        state.layers[layer].segment_default_color = "#00ff00"
    page.goto(viewer.get_viewer_url())
    deadline = time.monotonic() + 120
    while True:
        pixels = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB")).astype(int)
        if is_right(pixels[..., 1] > pixels[..., 0] + 20):
            return
        assert time.monotonic() < deadline, "neuroglancer never drew the mesh"
        page.wait_for_timeout(500)
