"""What goes wrong only on a GPU: its kernels, its memory, and models that assume a device."""

import numpy as np
import pytest
import torch
from funlib.geometry import Roi

from blockpredict.engine import transfer
from blockpredict.engine.network import Network
from blockpredict.engine.runners.tiles import TileRunner
from blockpredict.engine.sweep import columns, operations, reading
from blockpredict.engine.sweep.schedule import THINNEST, StepSize
from blockpredict.errors import StopRunError
from tests.engine.gpu import nets
from tests.engines import Engine
from tests.jobs import noise, write_volume
from tests.reference import whole_pass
from tests.stages.test_slabs import in_slabs

pytestmark = pytest.mark.gpu
ALL = [None, None]


@pytest.fixture(autouse=True)
def one_block(job, on_cuda):
    job.set_raw(noise((24, 24, 24)))
    job.settings["blocks"]["shape"] = [24, 24, 24]


def use(job, name, **args):
    job.settings["model"] |= {"factory": f"{nets.__file__}:{name}", "args": args}


def use_file(job, script):
    script.save(job.folder / "net.pt")
    job.settings["model"] = {"file": "net.pt", "precision": "float32"}


def blurred(job):
    return whole_pass(nets.Blur(), job.raw, (1, 1, 1), (1, 1, 1))


def assert_blurs(job):
    job.run()
    np.testing.assert_allclose(job.stored(), blurred(job), rtol=0, atol=1e-5)


def assert_stops(job):
    reply = job.cli("run", "--serial")
    assert (reply.code, job.status()["done"]) == (1, 0)
    assert "smaller tiles disagree" in " ".join(reply.text.split())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "part",
    [[ALL, ALL, [0, 1]], [ALL, [1, 2], [23, 24]], [ALL, ALL, ALL, ALL, [20, 21]]],
    ids=["first section", "last section of one channel", "one plane in x"],
)
def test_a_kernel_that_is_wrong_anywhere_in_a_tile_stops_the_run(job, part, precision):
    use(job, "WrongWhenLarge", limit=10_000, part=part)
    job.settings["model"]["precision"] = precision
    assert_stops(job)


def test_a_kernel_that_is_wrong_late_in_a_batch_stops_the_run(job):
    use(job, "WrongWhenLarge", limit=10_000, part=[[5, None]])
    job.settings["model"] |= {"input_shape": [12, 12, 12], "overlap": 0.25}
    assert_stops(job)


def placed(job):
    return Engine.of(job.config).predictor("cuda")


@pytest.mark.parametrize("leak", [0, 1e-4])
def test_varying_last_bits_allow_batches_but_a_leak_does_not(job, leak):
    use(job, "Unsteady", leak=leak)
    engine = Engine.of(job.config)
    spec = engine.inference.network_spec
    assert Network(spec, engine.sources.model, torch.device("cuda")).takes_batches == (not leak)


def test_a_larger_tile_is_checked_though_a_smaller_one_has_passed(job):
    use(job, "WrongWhenLarge", limit=10_000, part=[[0, 1], ALL, [20, None]])
    predictor = placed(job)
    predictor.predict(Roi((0, 0, 0), (8, 8, 8)))
    predictor.memory.make_room()  # so that it forgets the small shape
    with pytest.raises(StopRunError, match="smaller tiles disagree"):
        predictor.predict(Roi((0, 0, 0), (24, 24, 24)))


@pytest.mark.parametrize("quiet_from", [0, 4])
def test_rounding_in_quiet_background_is_no_fault(job, quiet_from):
    job.raw[quiet_from:] = 204 + noise(job.raw[quiet_from:].shape) % 2
    job.set_raw(job.raw)
    job.settings["input"]["pad"] = "reflect"
    use(job, "RoundsByShape")
    job.settings["model"]["precision"] = "tf32"
    assert job.cli("run", "--serial").code == 0


@pytest.mark.parametrize("flags", ["all", "conv"])
def test_float32_is_strict_though_the_factory_asks_for_tf32(job, flags):
    use(job, "asking_for_tf32", flags=flags)
    try:
        assert_blurs(job)
    finally:
        torch.backends.fp32_precision = "none"


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        f"Name:'{'/down' * 200}' Available memory of 0 is smaller than requested bytes of 97517568",
        "CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n",
    ],
    ids=["cuDNN", "onnxruntime", "with advice"],
)
def test_tiles_shrink_however_the_lack_of_memory_is_worded(job, text):
    use_file(job, torch.jit.script(nets.Cramped(10_000, text).eval()))
    assert_blurs(job)


def test_an_error_in_torchscript_keeps_its_first_line(job):
    use_file(job, torch.jit.script(nets.Cramped(10_000, "the cause\nsome advice").eval()))
    assert "the cause" in job.cli("run", "--serial").text


def test_a_kernel_that_is_wrong_in_a_corner_of_a_sweep_is_left_for_tiles(job, monkeypatch):
    make = operations.make_convolution

    def wrong(*arguments):
        def convolve(x):
            y = make(*arguments)(x)
            y[..., 20:, 20:] = 0
            return y

        return convolve

    monkeypatch.setattr(operations, "make_convolution", wrong)
    use(job, "Blur")
    assert "differs from a plain pass" in " ".join(job.cli("run", "--serial").text.split())
    np.testing.assert_allclose(job.stored(), blurred(job), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("precision", "bound"), [("float32", 1e-5), ("float16", 0.004)])
def test_a_sweep_in_many_steps_and_slabs_needs_no_tiles(job, monkeypatch, precision, bound):
    in_slabs(job, monkeypatch, rows=4)
    job.settings["model"]["precision"] = precision
    monkeypatch.setattr(columns, "GPU_STEP_SIZES", [THINNEST])
    monkeypatch.setattr(reading, "_LEAST_BYTES", 1)
    monkeypatch.delattr(TileRunner, "run_tiles")
    job.run()
    np.testing.assert_allclose(job.stored(), job.expected(), rtol=0, atol=bound)


def test_a_mask_and_blank_space_leave_each_convolution_five_shapes(job, monkeypatch):
    make, shapes = operations.make_convolution, []

    def watched(*arguments):
        convolve, own = make(*arguments), set()
        shapes.append(own)
        return lambda x: own.add(x.shape) or convolve(x)

    z, y, x = np.ogrid[-1:1:8j, -1:1:64j, -1:1:64j]
    job.set_raw(np.where(z + y + x < -1, noise((8, 64, 64)), 9).astype(np.uint8))
    inside = z**2 + y**2 + x**2 < 1
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype(np.uint8))
    job.settings["blocks"]["shape"] = [8, 24, 24]
    monkeypatch.setattr(columns, "GPU_STEP_SIZES", [StepSize(1, 8, 1, 0)])
    monkeypatch.setattr(operations, "make_convolution", watched)
    job.run()
    np.testing.assert_allclose(job.stored(), job.expected() * inside, rtol=0, atol=1e-5)
    assert 1 < max(map(len, shapes)) <= 5


def test_tiles_grow_once_another_program_has_left(job, monkeypatch):
    use(job, "Blur")
    job.settings["model"]["sweep"] = False
    with monkeypatch.context() as crowded:
        crowded.setattr(torch.cuda, "mem_get_info", lambda _: (400_000, 8e9))
        predictor = placed(job)
        block = predictor.read(Roi((0, 0, 0), job.raw.shape))
    assert len(block.first.passes.tiling.tiles) > 1
    passes = []
    (result,) = predictor.fetch(predictor.compute(block, passes.append))
    assert passes == [0]
    np.testing.assert_allclose(result, blurred(job), rtol=0, atol=1e-5)


def test_a_trace_with_constants_runs_outside_a_worker(job):
    use_file(job, torch.jit.trace(nets.PlainAttributes().eval(), torch.rand(1, 1, 9, 9, 9)))
    assert_blurs(job)


def test_tensors_that_are_plain_attributes_follow_the_model(job):
    use(job, "PlainAttributes")
    assert_blurs(job)


@pytest.mark.parametrize(("device", "as_text"), [("cuda", False), ("cpu", True)])
def test_a_model_that_names_its_own_device_runs_on_ours(job, device, as_text):
    use(job, "OwnDevice", as_text=as_text)
    job.settings["workers"]["device"] = device
    assert_blurs(job)


def test_a_block_of_any_size_pins_one_piece(monkeypatch):
    empty, pinned = torch.empty, []

    def watched(*arguments, **options):
        tensor = empty(*arguments, **options)
        pinned.extend([tensor.nbytes] if options.get("pin_memory") else [])
        return tensor

    monkeypatch.setattr(transfer, "PINNED_PIECE_BYTES", 1024)
    monkeypatch.setattr(torch, "empty", watched)
    values = np.arange(3003, dtype=np.uint16).reshape(3, 7, 143).transpose()
    link = transfer.Transfer(torch.device("cuda"))
    np.testing.assert_array_equal(link.download(link.upload(values)), values)
    assert pinned == [1024, 1024]


def test_slabs_leave_the_device_while_later_ones_are_computed(job, monkeypatch):
    in_slabs(job, monkeypatch, rows=4, dtype="uint8", range=[0, 1])
    use(job, "Blur")
    job.run()
    np.testing.assert_allclose(job.stored(), 255 * blurred(job).clip(0, 1), rtol=0, atol=0.51)
