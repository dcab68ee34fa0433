"""A TorchScript file, scripted or traced."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError, describe
from blockpredict.models.digest import digest_of_files
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.in_memory import refuse_non_finite
from blockpredict.models.loaders.pytorch import inert_pickle
from blockpredict.models.loaders.pytorch.training_mode import Call, refuse_training_mode


class Scripted(torch.nn.Module):
    """A TorchScript module that runs without graph optimisation.

    The profiling executor would optimise it again for each shape of tile, and fuse operators where
    tracing can't see them.
    """

    def __init__(self, script: torch.nn.Module) -> None:
        super().__init__()
        self.script = script

    @property
    def editable_graph(self) -> Any:
        """Its inlined graph, which no user's module shares. Edit it before the first pass."""
        return self.script.graph

    def forward(self, *inputs: torch.Tensor) -> Any:
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self.script(*inputs)


def is_available() -> bool:
    """Whether this torch can still load TorchScript."""
    return hasattr(torch.jit, "load")


def load(config: ModelConfig, device: str) -> LoadedModel:
    path, subject = Path(str(config.file)), f"model.file: {config.file}"
    if not is_available():
        raise ModelError(
            f"{subject} is TorchScript, which torch {torch.__version__} can no longer load.\n"
            "Install torch 2.14 or older. Or give the net as `model.factory` and `model.weights`, "
            "as a .pt2 from `torch.export.save`, or as ONNX."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            # The graph's constant tensors stay where they are loaded; the weights come back.
            script = torch.jit.load(path, map_location=device).cpu().float().eval()
    except Exception as error:
        raise ModelError(
            f"{subject} can't be loaded on {device} by torch {torch.__version__} "
            f"({describe(error)}).\nCopy it again, or export it again with `torch.export.save`."
        ) from error
    if not hasattr(script, "forward"):
        raise ModelError(f"{subject} has no `forward` method. Script or trace that method.")
    graph = script.graph
    torch._C._jit_pass_inline(graph)
    refuse_training_mode(_calls(graph), subject)
    refuse_non_finite(script, subject)
    _follow_input_device(graph)
    shape = _traced_shape(path)
    return LoadedModel(
        members=(Scripted(script).eval(),),
        digest=digest_of_files([path]),
        files=frozenset([path]),
        kind="TorchScript",
        ndim=len(shape) if shape else None,
        input_shape=shape,
        abilities=frozenset(["sweep"]) if _has_frozen_weights(graph) else LoadedModel.abilities,
    )


def _calls(graph: Any) -> Iterator[Call]:
    """Yield the aten calls outside any branch, which in a trace is all of them.

    An argument that is not constant stays a `Value`.
    """
    for node in graph.nodes():
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
            values = (v.toIValue() if _is_constant(v) else v for v in node.inputs())
            yield node.kind(), dict(zip(names, values, strict=False))


def _is_constant(value: Any) -> bool:
    return bool(value.node().kind() == "prim::Constant")


def _constants(graph: Any) -> list[Any]:
    return [node.output() for node in graph.findAllNodes("prim::Constant")]


def _follow_input_device(graph: Any) -> None:
    """Replace constant devices by the input's: a trace records `x.device` as a constant."""
    baked = [value for value in _constants(graph) if value.type().kind() == "DeviceObjType"]
    tensors = [value for value in graph.inputs() if value.type().kind() == "TensorType"]
    if baked and tensors:
        device = graph.prependNode(graph.create("prim::device", tensors[:1])).output()
        device.setType(baked[0].type())
        for value in baked:
            value.replaceAllUsesWith(device)


def _has_frozen_weights(graph: Any) -> bool:
    """Whether weights are constants of the graph. Those can't be cast, so all stays float32."""
    tensors = (v.toIValue() for v in _constants(graph) if v.type().kind() == "TensorType")
    return any(tensor.is_floating_point() and tensor.ndim for tensor in tensors)


class _ShapeReader(inert_pickle.Unpickler):
    """Reads each tensor as its shape. torch reads traced inputs only to run the model on them."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage, offset, shape, *_: torch.Size(shape)
        if name == "restore_type_tag":
            return lambda value, tag: value
        return super().find_class(module, name)

    def persistent_load(self, storage: Any) -> None:
        return None


def _traced_shape(path: Path) -> tuple[int, ...] | None:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("/traced_inputs.pkl")]
        stored = _ShapeReader(archive.open(names[0])).load() if names else {}
    first = next((value for value in stored.get("forward", ()) if type(value) is torch.Size), ())
    return tuple(first[2:]) if len(first) in (4, 5) else None
