"""The translation to torch against onnxruntime. A shape proxy needs only the same geometry."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from blockpredict.config import ModelConfig
from blockpredict.models.loaders import load_model
from blockpredict.models.tracing.errors import UnknownOperatorError
from tests.models.loaders import nets
from tests.models.loaders.exports import save_onnx
from tests.models.loaders.nets import noise, trained

KERNEL = np.linspace(0.5, 1, 36, dtype=np.float32).reshape(2, 2, 3, 3)
PAIR = np.array([0.5, 3], np.float32)
SEVEN = np.linspace(-1, 2, 7, dtype=np.float32)


def floats(*values):
    return np.array(values, np.float32)


def node(op_type, *constants, opset=19, outputs=1, dims=("n", 2, "y", "x"), **attributes):
    """A model of one node, whose first input is the image."""
    tensors = {f"c{i}": np.asarray(c) for i, c in enumerate(constants) if c is not None}
    inputs = ["x", *(f"c{i}" if c is not None else "" for i, c in enumerate(constants))]
    names = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, inputs, names, name="layer", **attributes)],
        "graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, dims)],
        [helper.make_empty_tensor_value_info(names[-1])],
        [numpy_helper.from_array(value, name) for name, value in tensors.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def resize(scale, mode="nearest", origin="half_pixel", **attributes):
    scales = floats(1, 1, scale, scale)
    return node(
        "Resize", None, scales, mode=mode, coordinate_transformation_mode=origin, **attributes
    )


def load(model, folder):
    onnx.save(model, folder / "m.onnx")
    return load_model(ModelConfig(file=folder / "m.onnx"))


def reach(run, shape):
    """For each input position, the outputs that change when its voxels rise or fall."""
    x = noise(*shape)
    base, changes = run(x), []
    for position in itertools.product(*map(range, shape[2:])):
        changed = torch.zeros(base.shape, dtype=torch.bool)
        for amount in (-1000, 1000):
            other = x.clone()
            other[0, :, *position] += amount * torch.arange(1, shape[1] + 1)
            changed |= run(other) != base
        changes.append(changed.any(1))
    return base.shape, torch.stack(changes)


def assert_same_values(model, shape):
    x = 8 * noise(*shape) - 4
    expected = model.original.load().members[0](x)
    torch.testing.assert_close(model.members[0](x), expected, rtol=1e-4, atol=2e-5, equal_nan=True)


def assert_same_geometry(model, shape):
    model = model.original.load()
    with torch.no_grad():
        real_shape, real = reach(model.members[0], shape)
        proxy_shape, shape_proxy = reach(model.shape_proxy, shape)
    assert proxy_shape == real_shape
    assert real.any()
    assert torch.equal(shape_proxy, real)


WINDOWS = {
    "plain": {},
    "even pads": {"pads": [1, 0, 1, 0], "strides": [1, 2]},
    "uneven pads": {"pads": [0, 2, 1, 0], "strides": [2, 1]},
    "large pads": {"pads": [2, 2, 2, 2]},
    "same upper": {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    "same lower": {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
    "valid": {"auto_pad": "VALID", "strides": [2, 2]},
    "dilated": {"dilations": [2, 1], "pads": [1, 1, 1, 1]},
}
UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN IsInf Log Neg Relu
    Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Celu Elu HardSigmoid HardSwish Identity
    LeakyRelu Mish Selu Softplus Softsign ThresholdedRelu GlobalAveragePool Dropout ArgMin
"""
BINARY = "Add Sub Mul Div Pow Greater LessOrEqual Max Min Mean Sum"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
REPRODUCED = {
    **{f"{op} {name}": node(op, KERNEL, **window)
       for op in ("Conv", "ConvTranspose") for name, window in WINDOWS.items()},
    **{f"MaxPool {name}": node("MaxPool", kernel_shape=[3, 3], **window)
       for name, window in WINDOWS.items()},
    **{f"AveragePool {name} {counts}":
       node("AveragePool", kernel_shape=[3, 3], count_include_pad=counts, **window)
       for name, window in WINDOWS.items() for counts in (0, 1)},
    "AveragePool ceil, with padding": node(
        "AveragePool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1,
        count_include_pad=1,
    ),
    **{f"{op} ceil {kernel} {pad}":
       node(op, kernel_shape=[kernel] * 2, strides=[2, 2], pads=[pad] * 4, ceil_mode=1)
       for op in ("MaxPool", "AveragePool") for kernel in (2, 3) for pad in (0, 1)},
    "grouped": node("Conv", KERNEL[:, :1], group=2),
    "strided 1x1": node("Conv", KERNEL[..., :1, :1], strides=[2, 2], auto_pad="SAME_UPPER"),
    "output padding": node("ConvTranspose", KERNEL, strides=[2, 2], output_padding=[1, 0]),
    "output padding, uneven": node(
        "ConvTranspose", KERNEL, strides=[2, 2], output_padding=[1, 1], pads=[1, 0, 0, 1]
    ),
    "output shape": node("ConvTranspose", KERNEL, strides=[2, 2], output_shape=[12, 14]),
    "nearest": resize(2),
    "nearest by 3": resize(3),
    "nearest floor": resize(3, origin="asymmetric", nearest_mode="floor"),
    "nearest down": resize(0.5, origin="asymmetric", nearest_mode="floor"),
    "nearest by 1.5": resize(1.5, origin="asymmetric", nearest_mode="floor"),
    "nearest of tensorflow": node(
        "Resize", floats(), floats(1, 1, 2, 2), opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor",
    ),
    "linear": resize(2, "linear"),
    "linear down": resize(0.5, "linear"),
    "linear corners": resize(2, "linear", "align_corners"),
    "cubic": resize(2, "cubic"),
    "sizes": node("Resize", None, None, [12, 14], axes=[2, 3]),
    "resize 10": node("Resize", floats(1, 1, 2, 2), opset=10),
    "upsample 7": node("Upsample", scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    "upsample 9": node("Upsample", floats(1, 1, 2, 3), opset=9),
    "slice": node("Slice", [1, -5], [-1, 2**63 - 1], [2, -1], [1, 2]),
    "slice 9": node("Slice", starts=[1], ends=[-2], axes=[3], opset=9),
    "split": node("Split", axis=3, num_outputs=2, outputs=2),
    "split sizes": node("Split", [2, 4], axis=2, outputs=2),
    **{f"pad {mode}": node("Pad", [0, 0, 1, 2, 0, 0, 0, 1], mode=mode)
       for mode in ("constant", "reflect", "edge", "wrap")},
    "pad axes": node("Pad", [-1, 2], None, [-1]),
    "pad 10": node("Pad", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=1.0, opset=10),
    "transpose": node("Transpose", perm=[0, 1, 3, 2]),
    "reshape": node("Reshape", [0, 0, 7, -1]),
    "unsqueeze": node("Unsqueeze", [-1, 2]),
    "squeeze": node("Squeeze", [0]),
    "flatten": node("Flatten", axis=3),
    "gather": node("Gather", [0, -1], axis=3),
    "gather one": node("Gather", 1, axis=1),
    "tile": node("Tile", [1, 1, 2, 1]),
    "expand": node("Expand", [2, 1, 1, 1]),
    "clip": node("Clip", np.float32(0), np.float32(1)),
    "prelu": node("PRelu", PAIR.reshape(2, 1, 1)),
    "batch norm": node("BatchNormalization", PAIR, PAIR, PAIR, PAIR),
    "instance norm": node("InstanceNormalization", PAIR, PAIR),
    "group norm": node("GroupNormalization", PAIR, PAIR, num_groups=1, opset=21),
    "layer norm": node("LayerNormalization", SEVEN, SEVEN, epsilon=0.5),
    "softmax": node("Softmax", axis=1),
    "softmax along x": node("Softmax"),
    "softmax 11": node("Softmax", axis=1, opset=11),
    "global pool": node("GlobalMaxPool"),
    "reduce": node("ReduceSum", [2]),
    "reduce 13": node("ReduceMean", axes=[1], keepdims=0, opset=13),
    "matmul": node("MatMul", np.outer(SEVEN, PAIR)),
    "pad value": node("Pad", [0, 1, 1, 2, 0, 0, 0, 1], np.float32(3)),
    "group norm 18": node("GroupNormalization", PAIR[:1], PAIR[1:], num_groups=1, opset=18),
    "log softmax 11": node("LogSoftmax", axis=2, opset=11),
    "clip 6": node("Clip", min=-1.0, max=2.0, opset=7),
    "clip above": node("Clip", None, np.float32(1)),
    "prelu along x": node("PRelu", SEVEN),
    "cubic of tensorflow": resize(2, "cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    "lp pool": node("LpPool", kernel_shape=[2, 2], p=3),
    **{op: node(op) for op in UNARY.split()},
    **{f"{op} alpha": node(op, alpha=0.3)
       for op in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu")},
    **{f"gelu {how}": node("Gelu", approximate=how, opset=20) for how in ("none", "tanh")},
    **{f"{op} {np.ndim(other)}": node(op, other)
       for op in BINARY.split()
       for other in (np.float32(2), SEVEN)},
    **{f"Reduce{op}": node(f"Reduce{op}", [1, -1], keepdims=0)
       for op in REDUCTIONS.split()},
    **{f"cast {to}": node("Cast", to=to) for to in (1, 6, 9)},
    "mod": node("Mod", np.float32(1.5), fmod=1),
    "argmax": node("ArgMax", axis=1, keepdims=0),
}  # fmt: skip


ONLY_GEOMETRY = [
    *(
        f"AveragePool {name} 0"
        for name in ("uneven pads", "large pads", "same upper", "same lower")
    ),
    *("AveragePool dilated 0", "AveragePool dilated 1", "cubic of tensorflow", "lp pool"),
]


@pytest.mark.parametrize("case", [case for case in REPRODUCED if case not in ONLY_GEOMETRY])
def test_node_has_the_values_of_onnxruntime(case, tmp_path):
    assert_same_values(load(REPRODUCED[case], tmp_path), (1, 2, 6, 7))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("DepthToSpace", {}), ("DepthToSpace", {"mode": "CRD"}), ("SpaceToDepth", {})],
)
def test_channels_are_shuffled_in_the_order_of_onnx(op_type, attributes, tmp_path):
    model = node(op_type, blocksize=2, dims=("n", 12, "y", "x"), **attributes)
    assert_same_values(load(model, tmp_path), (1, 12, 4, 6))


@pytest.mark.parametrize("case", ONLY_GEOMETRY)
def test_a_node_with_other_values_has_only_a_shape_proxy(case, tmp_path):
    model = load(REPRODUCED[case], tmp_path)
    with pytest.raises(UnknownOperatorError):
        model.members[0](noise(1, 2, 6, 7))
    assert_same_geometry(model, (1, 2, 6, 7))


NOT_REPRODUCED = {
    "unknown": node("CumSum", 2),
    "random": node("RandomUniformLike"),
    "reversed": node("Slice", [-1], [-99], [2], [-1]),
    "shifted nearest": resize(2, origin="asymmetric", nearest_mode="ceil"),
    "shifted linear": resize(2, "linear", "asymmetric"),
    "antialias": resize(0.5, "linear", antialias=1),
    "indices": node("MaxPool", kernel_shape=[2, 2], outputs=2),
    "uneven ceil": node("MaxPool", kernel_shape=[2, 2], pads=[0, 0, 1, 1], ceil_mode=1),
}


@pytest.mark.parametrize("case", NOT_REPRODUCED)
def test_a_node_with_no_exact_match_is_unsupported(case, tmp_path):
    op_type = NOT_REPRODUCED[case].graph.node[0].op_type
    with pytest.raises(UnknownOperatorError, match=rf"^{op_type} \(layer\)$"):
        load(NOT_REPRODUCED[case], tmp_path).original.load().shape_proxy(noise(1, 2, 6, 7))


@pytest.mark.parametrize("shape", [(1, 2, 7, 5), (1, 2, 6, 6), (1, 3, 6, 5), (1, 2, 6)])
def test_shape_that_the_graph_forbids_is_refused(shape, tmp_path):
    (member,) = load(node("Relu", dims=("n", 2, "4*y + 2", 5)), tmp_path).members
    assert member(noise(3, 2, 10, 5)).shape == (3, 2, 10, 5)
    with pytest.raises(ValueError, match=r"takes the shape \[any, 2, 4n \+ 2, 5\]"):
        member(noise(*shape))


def shuffling():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"), nn.PixelShuffle(2))


def normalizing():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4))


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (nets.UNet, {"opset": 11}),
        (nets.Cropping, {}),
        (shuffling, {}),
        (normalizing, {}),
        pytest.param(nets.Cropping, {"dynamo": True}, marks=pytest.mark.slow),
    ],
)
def test_exported_net_has_the_values_of_onnxruntime(factory, options, tmp_path):
    path = save_onnx(trained(factory), noise(2, 1, 12, 16), tmp_path / "m.onnx", True, **options)
    assert_same_values(load_model(ModelConfig(file=path)), (1, 1, 8, 10))
