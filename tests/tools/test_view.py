import contextlib
import io
import os
import re
import shutil
import signal
import socket
import sys
import time
import urllib.request
import zlib

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from blockpredict.cli.view import _of_one_input
from blockpredict.config import VolumeConfig
from blockpredict.config.loading import load_config
from blockpredict.jobs.expanding import load_jobs
from blockpredict.tasks.task import sources_of
from blockpredict.tools.layers import further_layer
from blockpredict.tools.viewer import Viewer
from blockpredict.volumes.opening import open_volume
from tests.jobs import write_volume
from tests.tools.models import model

CHROMIUM_FLAGS = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
]
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@contextlib.contextmanager
def viewing(job):
    config = load_config(job.config)
    with contextlib.closing(sources_of(config)) as sources, Viewer(sources) as viewer:
        yield viewer


def served(viewer, name, factors, end):
    """As the browser asks, in x, y, z and channel. Gives ([c,] z, y, x)."""
    token = viewer.neuroglancer.state.layers[name].source[0].url.rpartition("/")[2]
    place = "/".join(",".join(map(str, row)) for row in (factors, [0] * len(end), end))
    with fetch(f"{viewer.url.partition('/v/')[0]}/neuroglancer/npz/{token}/{place}") as reply:
        return np.load(io.BytesIO(zlib.decompress(reply.read()))).T


def test_zooming_out_reads_the_stored_levels_of_outputs_and_inputs(job):
    job.settings["model"] = model("linear", gains=[1.0, 2.0])
    job.settings["output"] |= {"layout": "ome", "levels": 2, "dtype": "float16"}
    job.run()
    fine, coarse = job.stored(job.output / "s0"), job.stored(job.output / "s1")
    with viewing(job) as viewer:
        np.testing.assert_array_equal(served(viewer, "input", [1] * 3, [40, 30, 12]), job.raw)
        np.testing.assert_array_equal(served(viewer, "output affs", [1] * 4, [40, 30, 12, 2]), fine)
        shutil.rmtree(job.output / "s0/0")
        found = served(viewer, "output affs", [2, 2, 1, 1], [20, 15, 12, 2])
        np.testing.assert_array_equal(found, coarse)
        found = served(viewer, "output affs", [4, 4, 1, 1], [10, 8, 12, 2])
        np.testing.assert_allclose(found[0, 0, 7, 0], coarse[0, 0, 14, :2].mean(), rtol=1e-3)
    for path in (job.output, job.output / "s0"):
        job.settings |= {"input": str(path), "output": str(job.folder / "next.zarr/a")}
        with viewing(job) as viewer:
            found = served(viewer, "input", [2, 2, 1, 1], [20, 15, 12, 2])
            np.testing.assert_array_equal(found, coarse)


def test_a_pyramid_that_is_not_written_yet_is_not_used(job):
    job.settings["model"] = model("linear")
    job.settings["output"] |= {"layout": "ome", "levels": 2}
    job.run()
    shutil.rmtree(job.output / "s1/0")
    job.cli("verify", "--all", "--repair", "--sample", 0)
    with viewing(job) as viewer:
        found = served(viewer, "output affs", [2, 2, 1], [20, 15, 12])
    expected = job.raw.reshape(12, 15, 2, 20, 2).mean((2, 4)) / 255
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_2d_png_with_no_model(job):
    Image.fromarray(job.raw[0]).save(job.folder / "raw.png")
    job.settings |= {"input": str(job.folder / "raw.png"), "model": {"file": "gone.pt2"}}
    with viewing(job) as viewer:
        np.testing.assert_array_equal(served(viewer, "input", [1] * 3, [40, 30, 1]), job.raw[:1])
        assert viewer.neuroglancer.state.layout.type == "xy"


def test_the_command_listens_on_loopback_until_ctrl_c(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        reply = job.cli("view", "--port", port)
    assert reply.code == 2
    assert "Give another --port" in reply.err

    restore_ctrl_c = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = job.start("view", "--port", str(port), **restore_ctrl_c)
    while "Ctrl-C" not in process.log.read_text():
        assert process.poll() is None, process.log.read_text()
        time.sleep(0.05)
    url = re.search(rf"http://127.0.0.1:{port}/\S+", process.log.read_text())[0]
    assert b"neuroglancer" in fetch(url).read()
    sockets = psutil.Process(process.pid).net_connections()
    assert [tuple(s.laddr) for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", port)]
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert "Traceback" not in process.log.read_text()


def test_a_missing_extra_is_named_with_its_install_command(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "neuroglancer", None)
    reply = job.cli("view")
    assert reply.code == 2
    assert re.search(r"pip install .*\[view\]", reply.err)


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield browser.new_page(viewport={"width": 320, "height": 240})
        browser.close()


def wait_for_picture(page, is_right):
    """The middle 160 by 120 pixels."""
    deadline = time.monotonic() + 120
    while True:
        shot = page.screenshot(clip={"x": 80, "y": 60, "width": 160, "height": 120})
        pixels = np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")).astype(int)
        if is_right(pixels):
            return pixels
        assert time.monotonic() < deadline, "the picture never became right"
        page.wait_for_timeout(200)


def covers(found, y, x):
    """At 4 pixels for each voxel of the input."""
    expected = np.zeros((30, 40), bool)
    expected[y, x] = True
    return np.array_equal(found, expected.repeat(4, 0).repeat(4, 1))


@pytest.mark.slow
def test_in_a_browser_the_layers_are_aligned_and_follow_the_run(job, page):
    raw = np.zeros((2, 30, 40), np.uint8)
    raw[:, 8:20, 10:30] = 255
    job.set_raw(raw, offset=[80, 9, 13])
    mask = np.array([[[0, 1, 1, 1, 1]]], np.uint8)  # all but the first 8 voxels in x
    placing = {
        "resolution": [0.08, 0.12, 0.032],
        "offset": [0.08, 0.009, 0.013],
        "units": ["um"] * 3,
    }
    job.settings |= {
        "model": model("linear", gains=[0.0, 1.0, 0.0, 0.0], stride=2),
        "mask": write_volume(job.folder / "m.zarr/m", mask, **placing),
        "roi": {"offset": [0, 4, 6], "shape": [2, 24, 30], "units": "voxels"},
        "output": [str(job.output), {"path": f"{job.output}-classes", "argmax": True}],
        "blocks": {"shape": [2, 12, 8]},
    }
    square = slice(8, 20), slice(10, 30)

    def show(*names):
        with viewer.neuroglancer.txn(overwrite=True) as state:
            state.layout, state.show_scale_bar, state.show_default_annotations = "xy", False, False
            state.position, state.cross_section_scale = [13 / 4 + 20, 9 / 4 + 15, 2.5], 1 / 4
            for layer in state.layers:
                layer.visible = layer.name in names

    def is_green(pixels):
        return pixels[..., 1] > pixels[..., [0, 2]].max(-1) + 100

    with viewing(job) as viewer:
        with viewer.neuroglancer.config_state.txn() as state:
            state.show_ui_controls = state.show_panel_borders = False
        show("input", "mask")
        page.goto(viewer.url)
        pixels = wait_for_picture(
            page, lambda p: covers(p.min(-1) == 255, *square) and p[0, 0, 2] > p[0, 0, 0]
        )
        assert covers(pixels[..., 2] > pixels[..., 0], slice(None), slice(8))

        job.run()
        (job.output / "0/0/0/1").unlink()
        job.cli("verify", "--all", "--repair", "--sample", 0)
        viewer.refresh()
        show("input", "output.0 affs")
        wait_for_picture(page, lambda p: covers(is_green(p), slice(8, 20), slice(10, 22)))
        job.run()
        viewer.refresh()
        pixels = wait_for_picture(page, lambda p: covers(is_green(p), *square))

        show("output.1 affs-classes")
        assert viewer.neuroglancer.state.layers["output.1 affs-classes"].type == "segmentation"
        wait_for_picture(
            page, lambda p: covers(p.any(-1), *square) and (p[60, 80] != pixels[60, 80]).any()
        )


def test_the_jobs_of_one_input_and_a_further_volume_are_layers_together(job):
    job.settings |= {"for_each": {"gain": [1.0, 2.0]}, "output": "out.zarr/{gain}"}
    job.settings["model"] = model("linear", gains=["{gain}"])
    results, labels = job.run(), job.raw.astype(np.uint64) << 40
    config, shown, _ = _of_one_input(load_jobs(job.config))
    setting = VolumeConfig(path=write_volume(job.folder / "labels.zarr", labels))
    with contextlib.closing(sources_of(config)) as sources:
        more = further_layer(open_volume(setting, "labels"), setting, sources.inputs[0].info)
        with Viewer(sources, None, shown, [more]) as viewer:
            np.testing.assert_array_equal(served(viewer, "labels", [1] * 3, [40, 30, 12]), labels)
            for gain, result in zip(["1.0", "2.0"], results, strict=True):
                found = served(viewer, f"gain={gain} output {gain}", [1] * 3, [40, 30, 12])
                np.testing.assert_array_equal(found, result[0].array[0])
