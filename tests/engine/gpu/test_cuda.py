"""The CUDA path. Run these with `make test ARGS="-m gpu"`."""

import numpy as np
import pytest
import torch

from blockpredict.engine import memory
from blockpredict.tasks.predict import layout
from tests import nets
from tests.jobs import noise, write_volume
from tests.reference import whole_pass
from tests.tasks.predict import normed_nets

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("precision", "bound"),
    [("float32", 1e-5), ("tf32", 5e-3), ("float16", 5e-3), ("bfloat16", 4e-2)],
)
def test_each_precision_is_within_its_rounding(job, precision, bound):
    job.settings["model"]["precision"] = precision
    job.run()
    np.testing.assert_allclose(job.stored(), job.expected(), rtol=0, atol=bound)
    assert job.cli("verify", "--all").code == 0


def test_a_worker_process_starts_for_each_gpu(job):
    job.settings["workers"]["device"] = "auto"
    assert f"{torch.cuda.device_count()} local worker(s) on cuda" in job.cli("run").out
    job.assert_exact()


def test_uint16_is_normalised_masked_and_quantised_on_the_device(job):
    expected = torch.from_numpy(job.expected()).sigmoid().numpy()
    mask = noise(job.raw.shape, seed=1) > 100
    job.set_raw(job.raw.astype(np.uint16) * 257)
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask, **placed)
    job.settings["output"] |= {"dtype": "uint16", "activation": "sigmoid"}
    job.run()
    assert np.abs(job.stored() - expected * mask * 65535).max() < 1.2


def test_batched_and_blended_tiles_equal_those_of_the_cpu(job, monkeypatch):
    monkeypatch.setattr(layout, "_slab_rows", lambda *_, **__: 2)
    job.settings["output"]["chunks"] = [2, 16, 16]
    job.settings["model"] |= {"args": {"padded": True}, "input_shape": [8, 16, 16], "overlap": 0.5}
    job.run()
    on_gpu = job.stored()
    job.settings["workers"]["device"] = "cpu"
    job.run(overwrite=True)
    np.testing.assert_allclose(on_gpu, job.stored(), rtol=0, atol=1e-5)


def test_tiles_shrink_when_the_gpu_really_runs_out_of_memory(job, monkeypatch):
    # A real allocator takes memory in pieces of many megabytes.
    simulated = torch.cuda.get_device_name() == "Simulated GPU"
    shape, room = ((32, 100, 100), 1.4e7) if simulated else ((128, 400, 400), 7e8)
    job.set_raw(noise(shape))
    job.settings["blocks"]["shape"] = list(job.raw.shape)
    monkeypatch.setattr(memory, "most_tile_voxels", lambda *_: 10**9)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        reply = job.cli("run", "--serial")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (reply.code, "ran out of memory" in reply.err) == (0, True)
    job.assert_exact()


@pytest.mark.slow
def test_compile(job):
    job.settings["model"] |= {"compile": True, "args": {"pooling": []}}
    job.run()
    expected = whole_pass(nets.unet(pooling=[]), job.raw, (2, 2, 2), (1, 1, 1))
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


def test_tune_times_tf32_and_both_16_bit_precisions(job):
    rows = [line.split() for line in job.cli("tune", "--no-compile").out.splitlines()]
    timed = [row[0] for row in rows if any("voxel/s" in word for word in row)]
    assert timed == ["float32", "tf32", "float16", "bfloat16"]


@pytest.mark.parametrize("sweep", [True, False])
def test_fixed_statistics_equal_those_of_the_cpu(job, sweep):
    model = {"factory": f"{normed_nets.__file__}:normed", "input_shape": [8, 16, 16]}
    job.settings["model"] |= model | {"statistics": "fixed", "sweep": sweep}
    job.run()
    on_gpu = job.stored()
    job.settings["workers"]["device"] = "cpu"
    job.run(overwrite=True)
    np.testing.assert_allclose(on_gpu, job.stored(), rtol=0, atol=1e-4)
