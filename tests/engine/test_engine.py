"""Choosing tiles, taking blocks in time, and torch's flags."""

import functools
import math
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch._dynamo
import zarr
from funlib.geometry import Roi

from benchmarks import nets as benchmark_nets
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.engine.predictor import Predictor
from blockpredict.engine.runners.tile_choice import TileChooser
from blockpredict.engine.torch_flags import computing
from blockpredict.geometry.tiling import cheapest_tiling
from blockpredict.outputs.arrays import Outputs
from blockpredict.worker.pacing import Gate
from tests import nets
from tests.engines import Engine, predictor_of
from tests.jobs import write_volume
from tests.reference import whole_pass


@pytest.fixture
def inference(job):
    """Of a U-Net with a context of 20, on a large empty volume."""
    zarr.create_array(str(job.input), shape=(2000,) * 3, dtype="uint8", overwrite=True)
    torch.save(benchmark_nets.UNet().state_dict(), job.folder / "weights.pt")
    job.settings["model"] = {"factory": f"{benchmark_nets.__file__}:UNet", "weights": "weights.pt"}
    del job.settings["blocks"]
    return Engine.of(job.config).inference


def cube(side, at=400):
    return Roi((at,) * 3, (side,) * 3)


def test_tiles_are_equal_and_an_edge_block_computes_only_what_it_needs(inference):
    tiling = TileChooser(inference, on_cpu=False).tiling(cube(200), 120**3)
    assert {tile.keep.shape for tile in tiling.tiles} == {(100, 100, 100)}
    assert TileChooser(inference, on_cpu=True).tiling(cube(8), 150**3).shape == (48, 48, 48)


def test_no_tensor_outgrows_2_to_the_30_values_however_much_memory_there_is(inference):
    shape = cheapest_tiling(inference.tilers(), inference.model.cost, cube(1000), 10**12).shape
    first_maps, joined_maps = (
        12 * math.prod(n - 2 for n in shape),
        24 * math.prod(n - 36 for n in shape),
    )
    assert 2**29 < max(first_maps, joined_maps) < 2**30


def test_the_memory_that_a_tile_needs_is_known_from_tracing(inference):
    net, live, peak = benchmark_nets.UNet(), 0, 0
    kernels = fast_convolutions(torch.device("cpu"))
    with torch.no_grad(), kernels, torch.profiler.profile(profile_memory=True) as profile:
        net.to(memory_format=torch.channels_last_3d)(torch.zeros(1, 1, 84, 84, 84))
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    for event in sorted(events, key=lambda event: event.start_ns()):
        peak = max(peak, live := live + event.nbytes())
    cost = inference.model.cost
    assert 0.7 < peak / (4 * cost.footprint((84, 84, 84)) * cost.values_per_voxel) < 1.6


def test_a_gpu_keeps_to_few_shapes_but_takes_a_new_one_that_pays(inference):
    chooser = TileChooser(inference, on_cpu=False)
    shapes = {chooser.tiling(cube(side), 10**8).shape for side in range(200, 150, -4)}
    assert shapes == {(240,) * 3}
    assert chooser.tiling(cube(8), 10**8).shape == (48, 48, 48)
    assert chooser.tiling(cube(200), 10**6).footprint <= 10**6


def test_the_next_block_is_taken_only_when_the_work_in_hand_runs_short():
    gate, entered = Gate(), threading.Event()
    assert gate.enter()
    gate.measured(read=1)
    gate.leave(ahead=60)
    threading.Thread(target=lambda: gate.enter() and entered.set(), daemon=True).start()
    assert not entered.wait(0.1)
    gate.expect(1.5)
    assert entered.wait(30)


def test_reading_and_writing_go_on_while_a_block_is_computed(job, monkeypatch):
    """Computing block 1 waits for the reading of block 2 and the writing of block 0."""
    read, write, reads, written = (
        Predictor.read,
        Outputs.write,
        threading.Semaphore(0),
        threading.Event(),
    )
    computing_second, overlapped = threading.Event(), []

    def counted_read(*arguments):
        block = read(*arguments)
        reads.release()
        return block

    def late_write(*arguments):
        computing_second.wait(20)
        checksums = write(*arguments)
        written.set()
        return checksums

    compute, blocks = Predictor.compute, []

    def waiting_compute(self, block, *arguments):
        blocks.append(block)
        result = compute(self, block, *arguments)
        if len(blocks) == 2:
            computing_second.set()
            overlapped.append(written.wait(20) and all(reads.acquire(timeout=20) for _ in range(3)))
        return result

    monkeypatch.setattr(Predictor, "read", counted_read)
    monkeypatch.setattr(Predictor, "compute", waiting_compute)
    monkeypatch.setattr(Outputs, "write", late_write)
    job.run()
    assert overlapped == [True]


def test_the_model_gets_channels_last_tiles_in_inference_mode(job, monkeypatch):
    seen, forward = [], torch.nn.Conv3d.forward

    def watched(self, x):
        if not x.is_meta and x.shape[1] > 1 and min(x.shape[2:]) > 8:
            layout = x.is_contiguous(memory_format=torch.channels_last_3d)
            seen.append((layout, torch.is_inference_mode_enabled(), self.training))
        return forward(self, x)

    monkeypatch.setattr(torch.nn.Conv3d, "forward", watched)
    job.run()
    assert seen[-1] == (True, True, False)


def test_tiles_outside_the_mask_are_not_computed(job, monkeypatch):
    mask = np.zeros(job.raw.shape, np.uint8)
    mask[0, 0, 0] = mask[-1, -1, -1] = 1
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask, **placed)
    job.settings["model"]["sweep"] = False
    engine = Engine.of(job.config)
    predictor, whole = engine.predictor(), Roi((0, 0, 0), job.raw.shape)
    predictor.memory.voxels = 4000
    unmasked = TileChooser(engine.inference, on_cpu=True).tiling(whole, 4000)
    assert len(predictor.read(whole).first.passes.tiling.tiles) == 2 < len(unmasked.tiles)
    np.testing.assert_allclose(predictor.predict(whole)[0], job.expected() * mask, atol=1e-5)


def test_a_mask_leaves_blended_values_inside_it_as_they_are(job):
    job.settings["model"] |= {"input_shape": [20, 28, 28], "overlap": 0.25}
    mask = np.zeros(job.raw.shape, np.uint8)
    mask[2, 3, 4] = mask[5:8, 19:22, 17:23] = 1
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask, **placed)
    job.settings["model"]["sweep"] = False
    engine = Engine.of(job.config)
    whole = Roi((0, 0, 0), job.raw.shape)
    (plain,) = replace(engine, mask=None).predictor().predict(whole)
    (masked,) = engine.predictor().predict(whole)
    assert masked.any()
    np.testing.assert_allclose(masked, plain * mask, atol=1e-5)


class Slabs:
    """A runner with no tiles and no model: each voxel is its z. It fails once, halfway."""

    streams = fails = True

    def prepare(self, region):
        return functools.partial(self.run, region.roi)

    def run(self, roi, take, before_pass):
        for z in range(roi.begin[0], roi.end[0]):
            slab = Roi((z, *roi.begin[1:]), (1, *roi.shape[1:]))
            take(slab, [torch.full((1, *slab.shape), float(z))])
            if self.fails:
                self.fails = False
                raise MemoryError


def test_a_predictor_masks_and_retries_any_runner(job):
    mask = np.zeros(job.raw.shape, np.uint8)
    mask[2, 3, 4] = mask[5, 9, 7] = 1
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", mask, **placed)
    job.settings["output"]["channels"] = [0]
    engine = Engine.of(job.config)
    predictor = predictor_of(engine.inference, engine.mask, Slabs())
    (result,) = predictor.predict(Roi((1, 1, 1), (6, 10, 10)))
    expected = mask * np.arange(len(mask))[:, None, None]
    np.testing.assert_array_equal(result[0], expected[1:7, 1:11, 1:11])


def test_jobs_that_differ_only_in_volumes_and_storage_need_the_same_network(job):
    def spec():
        return Engine.of(job.config).inference.network_spec

    first = spec()
    job.settings["input"] = write_volume(job.folder / "other.zarr", job.raw[:-1, :-2])
    job.settings["output"] |= {"path": str(job.folder / "else.zarr/out"), "dtype": "float16"}
    assert spec() == first
    job.settings["output"]["channels"] = [0]
    assert spec() != first


@pytest.mark.parametrize("own_setting", ["tf32", "ieee"])
def test_strict_float32_turns_tf32_off_and_leaves_the_callers_setting(own_setting):
    convolutions = torch.backends.cudnn.conv
    convolutions.fp32_precision = own_setting
    try:
        with computing("float32"):
            assert convolutions.fp32_precision != "tf32"
        assert convolutions.fp32_precision == own_setting
    finally:
        convolutions.fp32_precision = "tf32"


@pytest.mark.slow
def test_a_compiled_model_gives_the_same_result(job):
    job.settings["model"] |= {"compile": True, "args": {"pooling": []}}
    job.settings["blocks"]["shape"] = list(job.raw.shape)
    compiled_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    job.run()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > compiled_before
    expected = whole_pass(nets.unet(pooling=[]), job.raw, (2, 2, 2), (1, 1, 1))
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
