"""A file of one shape is swept at any size, unless its graph can't be carried over."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import blockpredict
from blockpredict.config import ModelConfig
from blockpredict.errors import ConfigError
from blockpredict.models.loaders import any_size, load_model
from blockpredict.models.loaders.onnx import translation
from blockpredict.tasks.predict import model_fit
from tests.jobs import noise
from tests.models import zoo
from tests.models.cases import Case, whole_pass
from tests.models.loaders import exports, nets
from tests.nets import seeded


class Frozen(nn.Module):
    """A padded net that leaves its input's size in a resize, a crop and two views."""

    def __init__(self, dilation=1):
        super().__init__()
        self.first = nn.Conv2d(1, 2, 3, padding=dilation + 1, dilation=dilation)
        self.below, self.last = nn.Conv2d(2, 8, 3, padding=1), nn.Conv2d(12, 2, 1)

    def forward(self, x):
        rows, columns = (int(n) for n in x.shape[2:])
        x = self.first(x).tanh()[:, :, 1 : rows + 1].narrow(3, 1, columns)
        below = self.below(functional.max_pool2d(x, 2))
        cells = below.view(-1, 2, 2, 2, rows // 2, columns // 2).permute(0, 1, 4, 2, 5, 3)
        resized = functional.interpolate(below, (rows, columns), mode="bilinear")
        return self.last(torch.cat([x, resized, cells.reshape(-1, 2, rows, columns)], 1))


def decomposed(net, example, path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(net, (example,)).run_decompositions(), file)
    return path


def use(job, net, save=exports.save_onnx, shape=(16, 20)):
    job.set_raw(noise((2, 38, 46)))
    job.settings["output"]["dtype"] = "float32"
    path = save(net, torch.rand(1, 1, *shape), job.folder / "model.bin")
    job.settings["model"] = {"file": str(path)}
    return blockpredict.plan(job.config)


def assert_whole_pass(job, net):
    job.run()
    np.testing.assert_allclose(job.stored(), whole_pass(net, [job.raw], Case(0, 2)), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save",
    [
        exports.save_exported,
        pytest.param(decomposed, marks=pytest.mark.slow),
        exports.save_onnx,
        lambda *arguments: exports.save_onnx(*arguments, dynamic=[0]),
    ],
    ids=["pt2", "decomposed", "ONNX", "ONNX of any batch"],
)
def test_frozen_sizes_are_carried_over(job, save):
    net = seeded(Frozen)
    assert use(job, net, save).why_tiles is None
    assert_whole_pass(job, net)


KERAS = """
<ir_version: 8, opset_import: ["": 15]>
unet (float[n, 16, 20, 1] x) => (float[n, 16, 20, 2] y)
<int64[4] first = {-1, 1, 16, 20}, int64[2] twice = {16, 20}, int64[1] zero = {0},
 int64[1] two = {2}> {
    a = Reshape(x, first)
    b = Conv <pads = [1, 1, 1, 1]> (a, w1)
    c = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (b, w2)
    d = Elu(c)
    e = ConvTranspose <pads = [0, 0, 1, 1], strides = [2, 2]> (d, w2)
    shape = Shape(d)
    front = Slice(shape, zero, two)
    sizes = Concat <axis = 0> (front, twice)
    f = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
        (d, , , sizes)
    g = Sum(b, e, f)
    h = Transpose <perm = [0, 2, 3, 1]> (g)
    y = Softmax(h)
}
"""


def test_a_graph_in_the_manner_of_keras_is_swept(job):
    def save(shape, path):
        model = onnx.parser.parse_model(KERAS.replace("16, 20", "{}, {}".format(*shape)))
        for name, channels in ("w1", 1), ("w2", 2):
            weight = nets.noise(2, channels, 3, 3).numpy() - 0.5
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        onnx.save(model, path)
        return path

    assert use(job, None, lambda _, x, path: save(x.shape[2:], path)).why_tiles is None
    job.run()
    whole = onnxruntime.InferenceSession(save(job.raw.shape[1:], job.folder / "whole.onnx"))
    (expected,) = whole.run(None, {"x": np.float32(job.raw / 255)[..., None]})
    np.testing.assert_allclose(job.stored(), np.moveaxis(expected, -1, 0), atol=1e-5)


def test_a_net_that_sees_further_than_its_exported_tile_is_exact(job):
    plan = use(job, net := seeded(lambda: Frozen(dilation=9)))
    assert (plan.exact, plan.why_tiles) == (True, None)
    assert_whole_pass(job, net)


def test_a_constant_of_the_tile_s_size_keeps_the_exported_tile(job):
    def fill(_, x):
        return x + torch.ones(int(x.shape[2]), int(x.shape[3]))

    plan = use(job, net := zoo.chain(nets.trained(), zoo.Net(fill)).eval(), shape=(32, 36))
    assert plan.why_tiles.startswith("the model takes only one size: ")
    assert plan.tile_shape[1:] == (32, 36)
    assert_whole_pass(job, net)


def test_an_operator_with_no_exact_match_stays_in_onnxruntime(job):
    net = zoo.chain(nets.trained(), nn.LPPool2d(2, 1), zoo.Net(lambda _, x: x.cumsum(1))).eval()
    plan = use(job, net, shape=(32, 36))
    assert any("runs in onnxruntime, because its CumSum" in note for note in plan.notes)
    assert_whole_pass(job, net)
    for key, value in ("precision", "bfloat16"), ("statistics", "fixed"):
        job.settings["model"] = {"file": job.settings["model"]["file"], key: value}
        with pytest.raises(ConfigError, match=f"model.{key} is {value}, but .* its CumSum"):
            blockpredict.plan(job.config, overwrite=True)


def test_a_translation_that_differs_is_not_used(job, monkeypatch):
    monkeypatch.setitem(translation._OPERATORS, "Tanh", lambda call: call.x.sigmoid())
    plan = use(job, net := nets.trained())
    assert any("its translation to torch differs by" in note for note in plan.notes)
    assert_whole_pass(job, net)


def test_a_run_that_began_in_onnxruntime_goes_on_there(job, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(model_fit, "why_unlike", lambda *_: "it is an earlier release")
        use(job, nets.trained())
        job.run()
    stored, path = job.stored(), job.run_folder / "plan.json"
    plan = json.loads(path.read_text())
    for key in ("is_translated", "why_untranslated", "why_one_size"):
        del plan["model"][key]
    path.write_text(json.dumps(plan))
    monkeypatch.setattr(translation.Translation, "forward", None)
    assert blockpredict.plan(job.config).tile_shape[1:] == (16, 20)
    job.run(redo=":,:,:")
    np.testing.assert_array_equal(job.stored(), stored)


@pytest.mark.parametrize(
    ("exported", "now", "target", "expected"),
    [
        ((1, 8, 8, 1), (1, 10, 12, 1), (-1, 1, 8, 8), [1, 1, 10, 12]),
        ((1, 8, 8, 8), (1, 8, 10, 12), (1, 2, 4, 8, 8), [1, 2, 4, 10, 12]),
        ((1, 2, 8, 8), (1, 2, 10, 12), (1, 2, 4, 2, 4, 2), [1, 2, 5, 2, 6, 2]),
        ((3, 2, 4, 2, 4, 2), (1, 2, 5, 2, 6, 2), (3, 2, 8, 8), [1, 2, 10, 12]),
    ],
)
def test_a_view_keeps_the_axes_that_it_joins_or_splits(exported, now, target, expected):
    assert any_size.viewed(exported, now, target, {}) == expected


def test_a_view_undoes_the_one_that_made_rows_of_the_voxels():
    joins = {}
    assert any_size.viewed((1, 8, 8, 4), (1, 10, 12, 4), (64, 4), joins) == [120, 4]
    assert any_size.viewed((64, 8), (120, 8), (1, 8, 8, 8), joins) == [1, 10, 12, 8]


class Resampling(nn.Module):
    """A net whose pads and resizes all decompose into indexing."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv3d(1, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        x = self.first(x)
        below = functional.avg_pool3d(functional.pad(x, [2, 0, 0, 0, 0, 0], "replicate"), 2)
        below = below[..., 1:]
        modes = ("nearest", "trilinear")
        return x + sum(functional.interpolate(below, scale_factor=2, mode=m) for m in modes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_decomposed_pads_and_resizes_are_restored(tmp_path):
    net, x = seeded(Resampling), nets.noise(1, 1, 6, 8, 12)
    path = decomposed(net, nets.noise(1, 1, 4, 6, 8), tmp_path / "m.pt2")
    torch.testing.assert_close(load_model(ModelConfig(file=path)).members[0](x), net(x))
