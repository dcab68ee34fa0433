"""Computing the nodes of an ONNX graph that do not depend on the voxels."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.models.loaders.onnx.call import UnsupportedNodeError
from blockpredict.models.loaders.onnx.graph import OnnxGraph, OnnxNode

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def is_foldable(node: OnnxNode) -> bool:
    """Whether a node's results follow from its inputs. A branch or loop can read other values."""
    has_body = any(isinstance(value, OnnxGraph) for value in node.attributes.values())
    return not (has_body or node.op_type.startswith(_RANDOM))


def evaluated(node: OnnxNode, inputs: Sequence[Any]) -> list[NDArray[Any]]:
    """Compute a node whose inputs are all constants, with ONNX's reference implementation."""
    if node.op_type == "Identity":  # torch's way to share a weight
        return list(inputs)
    if not is_foldable(node):
        raise UnsupportedNodeError
    try:
        feeds = dict(zip(node.inputs, inputs, strict=True))
        return [np.asarray(result) for result in _evaluator(node).run(None, feeds)]
    except Exception as error:
        raise UnsupportedNodeError from error


@functools.lru_cache(maxsize=4096)
def _evaluator(node: OnnxNode) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import, and many graphs never get here

    return ReferenceEvaluator(node.proto, opsets={"": node.opset})
