"""Models that keep state, exit, resize oddly or come with settings of their own."""

import contextlib
import dataclasses
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from ruamel.yaml import YAML

import blockpredict
from blockpredict.config import ModelConfig
from blockpredict.config.loading import load_config
from blockpredict.errors import ConfigError, ModelError, ResumeError, StopRunError
from blockpredict.models.loaders import load_model
from blockpredict.models.loaders.bioimageio import model as bioimageio_model
from blockpredict.models.tracing import search
from blockpredict.models.tracing.axis_mapping import Window
from blockpredict.outputs.arrays import Outputs
from tests.jobs import noise
from tests.models import odd_nets
from tests.models.cases import Case, from_zoo, limit_tiles, valid, whole_pass
from tests.models.loaders.exports import save_bioimageio
from tests.models.loaders.test_bioimageio import unpacked
from tests.reference import whole_pass as padded_pass

assert_close = partial(np.testing.assert_allclose, rtol=0, atol=1e-4)


def odd(name, **args):
    return {"factory": f"{odd_nets.__file__}:{name}", "args": args}


@pytest.fixture
def job(job):
    job.set_raw(noise((2, 30, 40)))
    return job


def run_half(job, monkeypatch):
    """Store two blocks, and then undo all patches."""
    write, blocks = Outputs.write, iter(range(99))

    def write_two(*arguments):
        if next(blocks) >= 2:
            raise StopRunError("stopped")
        return write(*arguments)

    monkeypatch.setattr(Outputs, "write", write_two)
    with pytest.raises(blockpredict.IncompleteError):
        job.run()
    monkeypatch.undo()


@pytest.mark.parametrize("what", ["buffer", "buffer's data", "attribute", "running mean"])
def test_a_model_with_state_is_not_exact_and_still_runs(job, what):
    job.settings["model"] = odd("Remembers", what=what)
    (reason,) = blockpredict.plan(job.config).why_inexact
    assert "has state" in reason
    job.run()
    assert_close(job.stored(), whole_pass(torch.nn.AvgPool2d(3, 1), [job.raw], valid(1)))


@pytest.mark.parametrize(
    "model",
    [odd("Remembers", what="last input"), odd("Remembers", what="cache"), odd("NamesItsLayers")],
)
def test_a_cache_or_a_variables_name_changes_nothing(job, model):
    job.settings["model"] = model
    plan = blockpredict.plan(job.config)
    assert (plan.exact, plan.context) == (True, (0, 1, 1))


@pytest.mark.parametrize(
    ("when", "command"),
    [
        ("eval", ["plan"]),
        ("always", ["plan"]),
        ("real", ["run", "--serial"]),
        ("on data", ["run", "--serial"]),
        ("on data", ["preview"]),
    ],
)
def test_a_model_that_exits_has_failed(job, monkeypatch, when, command):
    monkeypatch.chdir(job.folder)
    job.settings["model"] = odd("Quits", when=when)
    reply = job.cli(*command)
    assert reply.code != 0
    assert "sys.exit()" in reply.text


@pytest.mark.parametrize("factory", ["sys:exit", f"{odd_nets.__file__}:QuittingArray"])
def test_a_reader_that_exits_has_failed(job, factory):
    job.settings["input"] = {"factory": factory, "axes": "zyx", "voxel_size": [1, 1, 1]}
    reply = job.cli("run", "--serial")
    assert reply.code != 0
    assert "sys.exit()" in reply.text


def test_a_command_ends_the_processes_that_a_factory_started(job):
    job.settings["model"] = odd("with_a_logger", pid_file=str(job.folder / "pid"))
    assert job.start("plan").wait(300) == 0
    with contextlib.suppress(psutil.NoSuchProcess):
        logger = psutil.Process(int((job.folder / "pid").read_text()))
        psutil.wait_procs([logger], timeout=2)
        assert logger.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("factor", "size", "whole"), [(0.575, 150, 160), (1.5, 25, 26)])
def test_an_uneven_resize_factor_is_found_exactly_or_refused(job, factor, size, whole):
    job.settings["model"] = odd("Resizes", factor=factor) | {"input_shape": [size, size]}
    with pytest.raises(ModelError, match=f"Use {whole} for that axis"):
        blockpredict.plan(job.config)
    job.settings["model"]["input_shape"] = [whole, whole]
    assert blockpredict.plan(job.config).scale == (1, factor, factor)


def test_a_short_upsampling_completed_by_nearest_is_local(job, monkeypatch):
    limit_tiles(monkeypatch, 600)
    job.settings["model"] = odd("ShortUpsampling")
    assert blockpredict.plan(job.config).exact
    job.run()
    assert_close(job.stored(), whole_pass(odd_nets.ShortUpsampling(), [job.raw], Case(0, 2)))


def test_a_short_upsampling_that_is_interpolated_is_not_local(job, monkeypatch):
    monkeypatch.setattr(search, "_SEARCH_BUDGET", 200)
    job.settings["model"] = odd("ShortUpsampling", mode="bilinear") | {"input_shape": [16, 16]}
    assert not blockpredict.plan(job.config).exact


def test_a_run_keeps_its_tiles_when_its_net_is_now_found_local(job, monkeypatch):
    monkeypatch.setattr(search, "_SEARCH_BUDGET", 200)
    spread = Window.spread
    monkeypatch.setattr(Window, "spread", lambda *a: dataclasses.replace(spread(*a), shortfall=0))
    job.settings["model"] = odd("ShortUpsampling") | {"input_shape": [16, 16]}
    job.run()
    expected = job.stored()
    job.settings["output"]["path"] = str(job.folder / "half.zarr")
    run_half(job, monkeypatch)
    assert not blockpredict.plan(job.config).exact
    assert job.run().computed == 4
    assert_close(job.stored(job.folder / "half.zarr"), expected)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": {"pad": "reflect"}, "model": from_zoo("padded U-Net")}, "input.pad is reflect"),
        ({"model": {"input_shape": [20, 20], "overlap": 0.5, "step": [2, 2]}}, "model.step has no"),
        ({"model": {"input_shape": [20, 20]}}, "model.input_shape does not"),
        ({"model": {"activation": "tanh"}, "output": {"activation": "none"}}, "model.activation"),
        ({"workers": {"queue": "gpu"}}, "workers.queue"),
    ],
)
def test_a_setting_with_no_effect_is_named(job, changes, words):
    job.settings["model"] = from_zoo("valid")
    job.settings["input"]["pad"] = "edge"
    plain = blockpredict.plan(job.config)
    assert not plain.notes + plain.warnings
    for section, values in changes.items():
        job.settings[section] |= values
    plan = blockpredict.plan(job.config)
    assert words in " ".join(plan.notes + plan.warnings)


def test_a_path_in_args_starts_at_the_config(job, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    (job.folder / "level.txt").write_text("0.5")
    job.settings["model"] = odd("threshold", files={"level": "level.txt"})
    assert load_model(load_config(job.config).model).members[0].threshold == 0.5
    (elsewhere / "level.txt").write_text("0.25")
    assert load_model(load_config(job.config).model).members[0].threshold == 0.25
    assert (
        load_model(load_config(job.config, ["model.workdir=."]).model).members[0].threshold == 0.5
    )


@pytest.mark.parametrize(
    ("prefix", "other", "fits"),
    [
        ("net.", "loss_fn.pos_weight", True),
        ("a.b.", "criterion.w", True),
        ("net.", "head.w", False),
    ],
)
def test_a_training_modules_only_child_is_the_net(tmp_path, prefix, other, fits):
    net = odd_nets.Hinted()
    state = {prefix + name: value for name, value in net.state_dict().items()}
    torch.save({"state_dict": state | {other: torch.ones(1)}}, tmp_path / "last.ckpt")
    config = ModelConfig(**odd("Hinted"), weights=tmp_path / "last.ckpt")
    with contextlib.nullcontext() if fits else pytest.raises(ModelError, match="does not fit"):
        assert torch.equal(load_model(config).members[0].conv.weight, net.conv.weight)


class Package:
    """`odd_nets.Hinted` as the job's model, in a folder whose description can be changed."""

    def __init__(self, job):
        self._job, self.net = job, odd_nets.Hinted()
        architecture = odd_nets.__file__, "Hinted", {}
        path = save_bioimageio(
            self.net,
            torch.rand(1, 1, 16, 16),
            job.folder / "package.zip",
            weights="pytorch_state_dict",
            architecture=architecture,
        )
        self.folder = unpacked(path)
        self.content = YAML(typ="safe").load(self.folder / "rdf.yaml")
        self.content["format_version"] = "0.5.12"
        job.settings["model"] = {"file": str(self.folder / "rdf.yaml")}

    def save(self):
        YAML(typ="safe").dump(self.content, self.folder / "rdf.yaml")

    def assert_stored(self, pad):
        def net(x):
            return self.net(x[0].movedim(1, 0)).movedim(0, 1)[None]

        expected = padded_pass(net, self._job.raw, (0, 1, 1), (1, 1, 1), pad, lambda x: x)
        assert_close(self._job.stored(), expected)


@pytest.fixture
def package(job):
    return Package(job)


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_a_packages_pad_is_the_default(job, package, mode):
    package.content["inputs"][0]["pad"] = {"mode": mode}
    package.save()
    job.run()
    package.assert_stored(mode)
    job.settings["input"]["pad"] = "zeros"
    with pytest.raises(ResumeError, match=f"input.pad was {mode}"):
        job.run()
    job.run(overwrite=True)
    package.assert_stored("zeros")


@pytest.mark.parametrize("pad", [{"mode": "reflect"}, {"mode": "constant", "value": 7}])
def test_a_run_that_ignored_a_packages_pad_resumes_with_zeros(job, package, monkeypatch, pad):
    package.content["inputs"][0]["pad"] = pad
    package.save()
    load = bioimageio_model.load

    def load_without_pads(*arguments):
        model = load(*arguments)
        recipe = dataclasses.replace(model.recipe, pads=lambda _: [None])
        return dataclasses.replace(model, recipe=recipe)

    monkeypatch.setattr(bioimageio_model, "load", load_without_pads)
    run_half(job, monkeypatch)
    assert "this run began with zeros" in job.cli("plan").out
    assert job.run().computed == 4
    package.assert_stored("zeros")


def test_a_pad_that_cant_be_followed_is_refused(job, package):
    package.content["inputs"][0]["pad"] = {"mode": "constant", "value": 7}
    package.save()
    with pytest.raises(ConfigError, match="the constant 7"):
        job.run()


def test_an_optional_input_may_be_left_out(job, package):
    steps = [{"id": "zero_mean_unit_variance"}]
    hint = {"id": "hint", "optional": True, "preprocessing": steps}
    package.content["inputs"].append(package.content["inputs"][0] | hint)
    package.save()
    job.run()
    package.assert_stored("zeros")
    steps = [{"id": "scale_range", "kwargs": {"reference_tensor": "hint"}}]
    package.content["outputs"][0]["postprocessing"] = steps
    package.save()
    with pytest.raises(ModelError, match="optional input `hint`"):
        job.run(overwrite=True)


def test_lenient_weights_may_have_extra_keys_but_leave_nothing_random(job, package):
    entry = package.content["weights"]["pytorch_state_dict"]
    entry |= {"strict": False, "sha256": None}
    package.save()
    state = package.net.state_dict() | {"head.weight": torch.ones(1)}
    torch.save(state, package.folder / "weights.pt")
    job.run()
    package.assert_stored("zeros")
    del state["conv.bias"]
    torch.save(state, package.folder / "weights.pt")
    with pytest.raises(ModelError, match=r"Missing from the file: conv\.bias"):
        job.run(overwrite=True)
