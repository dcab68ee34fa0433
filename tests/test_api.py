import asyncio
import copy
import logging
import os
import random
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import funlib.persistence
import numpy as np
import pytest
import torch
import zarr
from funlib.geometry import Roi

import blockpredict
from blockpredict.config.loading import load_config
from tests import nets
from tests.jobs import files_in, noise
from tests.tools.models import Logarithm, Pair, linear, model

ARRAYS = {
    "numpy": lambda job: job.raw,
    "zarr": lambda job: zarr.open_array(job.input, mode="r"),
    "funlib": lambda job: funlib.persistence.open_ds(job.input),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_predict_is_exact_and_keeps_the_placement(job, kind, capsys):
    placing = {"voxel_size": np.array([40, 4, 4]), "offset": (80, 8, 12), "units": "nm"}
    keywords = placing if kind == "numpy" else {}
    output = blockpredict.predict(nets.unet(), ARRAYS[kind](job), job.output, **keywords)
    np.testing.assert_allclose(output.array[:], job.expected(), atol=1e-5)
    assert (output.path, output.axes) == (str(job.output), tuple("czyx"))
    assert (output.voxel_size, output.offset, output.units) == ((40, 4, 4), (80, 8, 12), "nm")
    assert output.as_funlib().roi == Roi((80, 8, 12), (480, 120, 160))
    assert capsys.readouterr() == ("", "")


def test_as_funlib_raises_rather_than_truncates(job):
    output = blockpredict.predict(linear(), job.raw, job.output, voxel_size=[50, 4.6, 4.6])
    assert output.voxel_size == (50, 4.6, 4.6)
    with pytest.raises(blockpredict.PlacementError, match=r"4\.6"):
        output.as_funlib()


def test_predict_with_several_inputs_a_roi_and_a_mask_on_the_inputs_grid(job):
    other, mask = noise(job.raw.shape, seed=1), noise(job.raw.shape, seed=2) > 100
    output = blockpredict.predict(
        Pair(),
        [job.raw, other],
        {"path": job.output, "select": "sum", "layout": "ome"},
        normalize="none",
        voxel_size=[40, 4, 4],
        offset=[80, 8, 12],
        mask=mask,
        roi={"offset": [2, 0, 5], "shape": [4, 30, 20], "units": "voxels"},
    )
    expected = (job.raw + other.astype(float)) * mask
    np.testing.assert_array_equal(output.array[0], expected[2:6, :, 5:25])
    assert output.as_funlib().offset == output.offset == (160, 8, 32)


def test_the_same_call_resumes_and_another_model_or_array_is_refused(job):
    net, raw = linear(), job.raw
    blockpredict.predict(net, raw, job.output)
    before = files_in(job.output)
    blockpredict.predict(net, raw.copy(), job.output)
    for module, array in ((linear([2.0]), raw), (net, raw[::-1])):
        with pytest.raises(blockpredict.ResumeError):
            blockpredict.predict(module, array, job.output)
    assert files_in(job.output) == before
    output = blockpredict.predict(linear([2.0]), raw, job.output, overwrite=True)
    np.testing.assert_allclose(output.array[0], raw / 127.5, atol=1e-6)


@pytest.mark.parametrize("kind", ["zarr", "funlib"])
def test_predict_never_overwrites_its_input(job, kind):
    before = files_in(job.folder)
    with pytest.raises(blockpredict.OutputError, match="overlaps the input"):
        blockpredict.predict(linear(), ARRAYS[kind](job), job.input, overwrite=True)
    assert files_in(job.folder) == before


def test_errors_are_typed(job):
    net, raw = linear(), job.raw
    for error, arguments, keywords in [
        (blockpredict.ModelError, (torch.sigmoid, raw, job.output), {}),
        (blockpredict.VolumeError, (net, str(job.input), job.output), {}),
        (blockpredict.VolumeError, (net, raw.astype(np.int16), job.output), {}),
        (blockpredict.ConfigError, (net, raw, job.output), {"activation": "sigmod"}),
        (blockpredict.ConfigError, (net, raw, [job.output, job.output]), {}),
        (blockpredict.IncompleteError, (Logarithm(), raw * 0, job.output), {}),
    ]:
        with pytest.raises(error):
            blockpredict.predict(*arguments, **keywords)
    for config in (job.folder / "missing.yaml", {"model": {}}):
        with pytest.raises(blockpredict.ConfigError):
            blockpredict.plan(config)


def test_run_and_plan_take_a_path_a_dict_or_a_config(job, capsys):
    job.settings["model"] = model("linear")
    configs = [Path(job.config), job.settings, blockpredict.Config(**job.settings)]
    assert configs[2] == load_config(job.config)
    before = files_in(job.folder)
    assert [blockpredict.plan(config).blocks for config in configs] == [12] * 3
    assert files_in(job.folder) == before
    results = [blockpredict.run(config, serial=True) for config in configs]
    assert [(result.blocks, result.computed) for result in results] == [(12, 12), (12, 0), (12, 0)]
    (output,) = results[2]
    np.testing.assert_allclose(output.array[0], job.raw / 255, atol=1e-6)
    assert capsys.readouterr() == ("", "")
    job.run(progress=True)
    assert "already complete" in capsys.readouterr().out


def global_state():
    cudnn, root = torch.backends.cudnn, logging.getLogger()
    return {
        "flags": (cudnn.benchmark, cudnn.allow_tf32, torch.get_float32_matmul_precision()),
        "modes": (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()),
        "torch's generator": torch.get_rng_state().tolist(),
        "other generators": (np.random.get_state()[1].tolist(), random.getstate()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": (dict(os.environ), Path.cwd(), list(sys.path), sys.stdout, sys.stderr),
        "logging": (root.level, list(root.handlers)),
        "warnings": list(warnings.filters),
    }


def test_the_callers_module_and_global_state_are_left_alone(job):
    net = torch.nn.Sequential(nets.unet(), torch.nn.BatchNorm3d(2), torch.nn.Dropout()).double()
    weights, raw = copy.deepcopy(net.train().state_dict()), job.raw.copy()
    blockpredict.predict(linear(), raw, job.folder / "imports.zarr")
    before = global_state()
    blockpredict.predict(net, raw, job.folder / "a.zarr", precision="bfloat16")
    assert global_state() == before
    job.settings["model"] = model("linear") | {"precision": "float32"}
    job.run()
    assert global_state() == before
    assert all(layer.training for layer in net.modules())
    assert all(p.requires_grad and p.is_contiguous() for p in net.parameters())
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    np.testing.assert_array_equal(raw, job.raw)


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def in_an_event_loop(work):
    """As in a notebook."""

    async def cell():
        return work()

    return asyncio.run(cell())


@pytest.mark.parametrize("call", [in_a_thread, in_an_event_loop])
def test_predict_and_run_with_worker_processes_work_anywhere(job, call, capsys):
    net = linear()
    output = call(lambda: blockpredict.predict(net, job.raw, job.folder / "a.zarr"))
    np.testing.assert_allclose(output.array[0], job.raw / 255, atol=1e-6)
    before = global_state()
    assert call(lambda: job.run(serial=False)).computed == 12
    assert global_state() == before
    job.assert_exact()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("command", "word"), [([], "preview"), (["run"], "changed")])
def test_help_imports_neither_torch_nor_numpy(command, word):
    line = [sys.executable, "-X", "importtime", "-m", "blockpredict", *command, "--help"]
    reply = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in reply.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy"}
    assert word in reply.stdout


def test_loading_the_api_adds_no_warnings_filter():
    code = "import warnings as w, blockpredict as b; f = w.filters[:]; b.run; assert w.filters == f"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_public_name_exists():
    assert all(getattr(blockpredict, name).__doc__ for name in blockpredict.__all__)
    assert not hasattr(blockpredict, "predcit")
