"""A tile or window of one value is computed once."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blockpredict.engine.network import Network, Trust
from blockpredict.engine.runners import blank_tiles
from tests.jobs import noise


@pytest.mark.parametrize("overlap", [None, 0.5])
def test_blank_tiles_take_no_passes_and_give_the_same_bytes(job, monkeypatch, overlap):
    raw = noise((12, 24, 200))
    raw[..., 20:110], raw[..., 110:], raw[5, 7, 181] = 0, 90, 91
    job.set_raw(raw)
    job.settings["input"]["pad"] = "edge"
    job.settings["output"] |= {"dtype": "uint8", "range": [-2, 2]}
    job.settings["model"] |= {"args": {"padded": True}, "sweep": False}
    if overlap:
        job.settings["model"] |= {"input_shape": [8, 16, 16], "overlap": overlap}
    job.settings["blocks"]["shape"] = [12, 24, 200 if overlap else 8]
    tiles, call = [], Network.__call__
    monkeypatch.setattr(Network, "__call__", lambda s, x: tiles.append(len(x[0])) or call(s, x))
    job.run()
    stored, fewer = job.stored(), sum(tiles)
    monkeypatch.setattr(blank_tiles, "_values_of", lambda _: {})
    job.run(overwrite=True)
    np.testing.assert_array_equal(stored, job.stored())
    assert fewer < 0.9 * (sum(tiles) - fewer)


def test_a_random_model_draws_anew_for_each_blank_tile():
    class Noisy(SimpleNamespace):
        def __call__(self, inputs):
            return [inputs[0] + torch.rand_like(inputs[0]) / 100]

    run = blank_tiles.BlankTiles(Noisy(trust=Trust(), device=torch.device("cpu")))
    results = torch.cat([run([torch.zeros(2, 1, 4, 4, 4)])[0] for _ in range(2)])
    assert len(results.unique(dim=0)) == 4
