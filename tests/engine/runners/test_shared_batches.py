"""Small 2D images of several jobs in one forward pass."""

import numpy as np
import torch

from blockpredict.engine.network import Network
from tests.engines import Engine
from tests.jobs import noise, write_volume


def test_images_of_one_size_share_a_pass_and_keep_their_own_results(job, monkeypatch):
    images = [noise((20, 24), 0), noise((20, 30), 1), noise((20, 24), 2)]
    model = {"factory": "torch.nn:AvgPool2d", "args": {"kernel_size": 3, "stride": 1}}
    cached, blocks = None, []
    for number, image in enumerate(images):
        path = write_volume(job.folder / f"{number}.zarr", image)
        engine = Engine.of(job.settings | {"model": model, "input": path, "blocks": {}})
        cached = cached or engine.model()
        predictor = engine.predictor(model=cached)
        blocks.append((predictor, predictor.read(engine.inference.blocks.roi(0))))
    sizes, forward = [], Network.__call__
    monkeypatch.setattr(Network, "__call__", lambda s, x: sizes.append(len(x[0])) or forward(s, x))
    cached.network.trust.model = True  # no passes but the jobs' own
    for image, (predictor, block) in zip(images, blocks, strict=True):
        padded = torch.tensor(np.pad(image, 1) / 255)[None]
        expected = torch.nn.functional.avg_pool2d(padded, 3, 1)
        found = predictor.fetch(predictor.compute(block))[0]
        np.testing.assert_allclose(found[0], expected, rtol=0, atol=1e-6)
    assert sizes == [2, 1]
