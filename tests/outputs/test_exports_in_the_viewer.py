"""TIFF and precomputed outputs in neuroglancer."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import neuroglancer
import numpy as np
import pytest

from tests.outputs.shades import assert_close, shades, use
from tests.tools.test_view import covers, page, served, viewing, wait_for_picture  # noqa: F401


class _ForAnyPage(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Access-Control-Allow-Origin", "*")
        super().end_headers()


@pytest.fixture
def address(job):
    """Where the job's folder is served."""
    handler = functools.partial(_ForAnyPage, directory=job.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", ["result.tif", "bare.tif", "precomputed://result"])
def test_view_shows_the_blocks_or_else_the_export(job, path):
    job.settings["blocks"]["shape"] = [12, 30, 40]
    use(job, path=path, levels=2)
    job.set_raw(job.raw, offset=[80, 8, 16])
    job.run()
    if path == "bare.tif":
        shutil.rmtree(job.folder / "bare.tif.blockpredict")
    with viewing(job) as viewer:
        found = served(viewer, viewer.output_layers[0].name, [1] * 4, [40, 30, 12, 3])
    assert_close(found, shades(job.raw))


@pytest.mark.slow
def test_a_browser_puts_a_precomputed_volume_on_its_input(job, address, page):  # noqa: F811
    raw = np.zeros((2, 30, 40), np.uint8)
    raw[:, 8:20, 10:30] = 255
    job.set_raw(raw, offset=[80, 8, 16])
    job.settings["roi"] = {"offset": [0, 4, 6], "shape": [2, 24, 30], "units": "voxels"}
    use(job, path="precomputed://result", channels=[0], dtype="uint8", levels=2)
    job.run()
    with viewing(job) as viewer:
        with viewer.neuroglancer.config_state.txn() as state:
            state.show_ui_controls = state.show_panel_borders = False
        with viewer.neuroglancer.txn() as state:
            state.layout, state.show_scale_bar, state.show_default_annotations = "xy", False, False
            state.position, state.cross_section_scale = [4 + 20, 2 + 15, 2.5], 1 / 4
            for layer in state.layers:
                layer.visible = layer.name == "input"
            state.layers["volume"] = neuroglancer.ImageLayer(
                source=f"precomputed://{address}/result",
                shader="void main() { emitRGB(vec3(0, toNormalized(getDataValue()), 0)); }",
                opacity=0.5,
            )
        page.goto(viewer.url)

        def is_pale_green_square(pixels):
            is_green = pixels[..., 1] > pixels[..., 0] + 50
            return covers(is_green & (pixels[..., 0] > 100), slice(8, 20), slice(10, 30))

        wait_for_picture(page, is_pale_green_square)
