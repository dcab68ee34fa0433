import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.models.loaders import load_model

ONE = np.ones(1, "f4")


def saved(path, kind, training):
    if kind == "Dropout":
        constants = {"ratio": np.float32(0.5), "mode": np.bool_(training)}
        node = helper.make_node(kind, ["x", *constants], ["y"])
    else:
        constants = dict.fromkeys(("scale", "bias", "mean", "var"), ONE)
        results = ["y", "new_mean", "new_var"] if training else ["y"]
        node = helper.make_node(kind, ["x", *constants], results, training_mode=int(training))
    x, y = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 1, 8, 8])] for n in "xy")
    values = [numpy_helper.from_array(np.array(v), name) for name, v in constants.items()]
    graph, opsets = helper.make_graph([node], "net", x, y, values), [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return ModelConfig(file=path)


@pytest.mark.parametrize("kind", ["Dropout", "BatchNormalization"])
def test_an_export_in_training_mode_is_refused(tmp_path, kind):
    assert load_model(saved(tmp_path / "a.onnx", kind, False)).kind == "ONNX"
    with pytest.raises(ModelError, match="training mode"):
        load_model(saved(tmp_path / "b.onnx", kind, True))
