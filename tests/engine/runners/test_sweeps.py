"""When a job is swept, what the sweep saves, and when it turns to tiles."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from funlib.geometry import Roi

from blockpredict.engine.feeding import Feeder
from blockpredict.engine.predictor import Predictor
from blockpredict.engine.runners.interface import Region
from blockpredict.engine.runners.tiles import TileRunner
from blockpredict.engine.sweep import columns, occupancy, operations, reading
from blockpredict.engine.sweep.rows import Sweep
from blockpredict.engine.sweep.schedule import THINNEST
from blockpredict.errors import StopRunError
from tests import nets
from tests.engine.sweep import odd_nets
from tests.engines import Engine
from tests.jobs import noise
from tests.reference import whole_pass
from tests.stages.test_slabs import in_slabs


@pytest.fixture(autouse=True)
def thin_steps(monkeypatch):
    monkeypatch.setattr(columns, "CPU_STEP_SIZES", [THINNEST])


@pytest.fixture
def tiled(monkeypatch):
    """The regions that have run on tiles."""
    regions, run_tiles = [], TileRunner.run_tiles

    def watched(self, passes, *arguments):
        regions.append(passes.region.roi)
        run_tiles(self, passes, *arguments)

    monkeypatch.setattr(TileRunner, "run_tiles", watched)
    return regions


def placed(job):
    engine = Engine.of(job.config)
    model = engine.model()
    model.network.trust.is_timed = True
    return engine.predictor(model=model)._runner


def spoil_convolutions(monkeypatch, spoil):
    make = operations.make_convolution

    def spoiled(*arguments):
        convolve = make(*arguments)
        return lambda x: spoil(convolve(x))

    monkeypatch.setattr(operations, "make_convolution", spoiled)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["factory", "script", "pt2", "ensemble"])
def test_each_form_of_torch_model_is_swept(job, tiled, form):
    expected = job.expected()
    if form == "script":
        torch.jit.script(odd_nets.plain()).save(job.folder / "net.pt")
        job.settings["model"] = {"file": "net.pt"}
    if form == "pt2":
        sizes = [dict.fromkeys((2, 3, 4), torch.export.Dim.DYNAMIC)]
        program = torch.export.export(
            odd_nets.plain(), (torch.rand(1, 1, 9, 9, 9),), {}, dynamic_shapes=sizes
        )
        torch.export.save(program, job.folder / "net.pt2")
        job.settings["model"] = {"file": "net.pt2"}
    if form in ("script", "pt2"):
        expected = whole_pass(odd_nets.plain(), job.raw, (1, 1, 1), (1, 1, 1))
    if form == "ensemble":
        for seed in (0, 1):
            torch.save(nets.unet(seed=seed).state_dict(), job.folder / f"{seed}.pt")
        job.settings["model"]["weights"] = ["0.pt", "1.pt"]
        expected = (expected + whole_pass(nets.unet(seed=1), job.raw, (4, 6, 6), (1, 2, 2))) / 2
    job.run()
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
    assert not tiled


def test_a_block_frees_its_input_without_the_garbage_collector(job, monkeypatch, request):
    engine, slabs, read = Engine.of(job.config), [], Feeder.read

    def watched(self, tiles):
        slabs.append(weakref.ref(raw := read(self, tiles)))
        return raw

    monkeypatch.setattr(Feeder, "read", watched)
    predictor = engine.predictor()
    request.addfinalizer(gc.enable)
    gc.disable()
    predictor.predict(Roi((0, 0, 0), engine.inference.roi.shape))
    assert {slab() is None for slab in slabs} == {True}


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("PoolsChannels", "a sweep has no rule for layer `head` (AvgPool3d)"),
        ("WritesThroughView", "in place through a view"),
        ("TestsDevice", "its code tests the device"),
    ],
)
def test_a_model_that_cannot_be_captured_runs_on_tiles_and_the_plan_says_why(job, tiled, name, why):
    job.settings["model"] = {"factory": f"{odd_nets.__file__}:odd", "args": {"name": name}}
    assert why in json.loads(job.cli("plan", "--json").out)["why_tiles"]
    job.run()
    expected = whole_pass(odd_nets.odd(name), job.raw, (1, 1, 1), (1, 1, 1))
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
    assert len(tiled) == 12


@pytest.mark.parametrize("first", [True, False])
def test_a_run_resumes_on_the_other_form(job, monkeypatch, tiled, first):
    compute, computed = Predictor.compute, []

    def stop_after_five(*arguments):
        if len(computed) >= 5:
            raise StopRunError("enough")
        computed.append(None)
        return compute(*arguments)

    job.settings["model"]["sweep"] = first
    with monkeypatch.context() as stopping:
        stopping.setattr(Predictor, "compute", stop_after_five)
        assert job.cli("run", "--serial").code == 1
    left = 12 - job.status()["done"]
    job.settings["model"]["sweep"] = not first
    assert ("model.sweep is false" in job.cli("plan").out) == first
    job.run()
    job.assert_exact()
    assert len(tiled) == (left if first else 5)
    assert 0 < left < 12


def refuse(_):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("spoil", "why", "blank_rows"),
    [
        (lambda y: y * 1.01, "differs from a plain pass", 0),
        (lambda y: y * 1.01, "differs from a plain pass", 20),
        (refuse, "no such kernel", 0),
    ],
)
def test_a_sweep_that_fails_its_check_stores_nothing(job, monkeypatch, spoil, why, blank_rows):
    job.set_raw(noise((60, 16, 16)) * (np.arange(60) >= blank_rows)[:, None, None])
    in_slabs(job, monkeypatch, rows=4)
    job.settings["blocks"]["shape"] = [60, 16, 16]
    spoil_convolutions(monkeypatch, spoil)
    reply = job.cli("run", "--serial")
    assert why in " ".join(reply.text.split())
    job.assert_exact()


def test_a_sweep_that_runs_out_of_memory_goes_on_in_columns(job, monkeypatch, tiled):
    def cramped(y):
        if y[0, 0].numel() > 2 * 90 * 90:
            raise torch.OutOfMemoryError("out of memory")
        return y

    job.set_raw(noise((8, 190, 200)))
    job.settings["blocks"]["shape"] = [8, 190, 200]
    monkeypatch.setattr(columns.ColumnCutter, "_axis_for", lambda *_: 0)
    spoil_convolutions(monkeypatch, cramped)
    assert "column(s)" in job.cli("run", "--serial").text
    job.assert_exact()
    assert not tiled


@torch.no_grad()
def test_a_sweep_in_thin_steps_computes_no_more_than_one_pass(job, monkeypatch):
    swept, whole, pieces = [], [], []
    monkeypatch.setattr(occupancy.Occupancy, "scan", lambda *_: None)  # padding is blank space
    spoil_convolutions(monkeypatch, lambda y: swept.append(y.numel()) or y)
    passes = placed(job).prepare(Region(Roi((0, 0, 0), job.raw.shape)))
    passes(lambda roi, _: pieces.append(roi), lambda _: None)
    net = nets.unet()
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
            layer.register_forward_hook(lambda _, __, y: whole.append(y.numel()))
    whole_pass(net, job.raw, (4, 6, 6), (1, 2, 2))
    assert len(pieces) > 10
    assert sum(swept) == sum(whole)


@torch.no_grad()
def test_a_longer_region_holds_no_more_rows_and_reads_each_once(job, monkeypatch):
    job.set_raw(noise((100, 8, 8)))
    monkeypatch.setattr(reading, "_LEAST_BYTES", 1)
    sweeper, read, advance = placed(job), Feeder.read, Sweep.advance
    reads, held = [], []

    def watched(self, step):
        parts = [part.values for waiting in self._waiting.values() for part in waiting]
        pieces = [values for values in parts if torch.is_tensor(values)]
        held.append(sum(piece.untyped_storage().nbytes() for piece in pieces))
        return advance(self, step)

    def most_held(length):
        reads.clear()
        passes = sweeper.prepare(Region(Roi((0, 0, 0), (length, 8, 8))))
        passes(lambda *_: None, lambda _: None)
        assert max(held) <= 4 * passes.schedules[0].peak_values()
        return max(held)

    monkeypatch.setattr(Sweep, "advance", watched)
    monkeypatch.setattr(Feeder, "read", lambda *a: reads.append(read(*a)) or reads[-1])
    assert 0 < most_held(20) == most_held(100)
    assert [raw.roi.shape[0] for raw in reads] == [20, 16, 16, 16, 16, 16, 8]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_batch_norm_after_a_transposed_convolution_is_swept(job, tiled, groups):
    job.settings["model"] = {
        "factory": f"{odd_nets.__file__}:spreading",
        "args": {"groups": groups},
    }
    job.run()
    with torch.no_grad():
        expected = odd_nets.spreading(groups)(torch.from_numpy(job.raw)[None, None] / 255)[0]
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)
    assert not tiled
