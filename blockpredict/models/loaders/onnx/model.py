"""An ONNX file, translated to torch or run by onnxruntime."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError, describe, import_extra
from blockpredict.models.digest import digest_of_files
from blockpredict.models.loaded import LoadedModel, Original
from blockpredict.models.loaders.onnx.graph import OnnxGraph, read_graph
from blockpredict.models.loaders.onnx.layout import find_channels_last
from blockpredict.models.loaders.onnx.translation import Translation
from blockpredict.models.loaders.sizes import spatial_ndim


class RuntimeModule(torch.nn.Module):
    """An onnxruntime session as a torch module.

    It takes and returns tensors in the graph's own layout, on the device of the input.
    """

    def __init__(self, session: Any, graph: OnnxGraph) -> None:
        super().__init__()
        self.session = session
        self._dtypes = {value.name: value.dtype for value in graph.inputs}

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        feeds = {
            name: tensor.detach().cpu().contiguous().numpy().astype(dtype, copy=False)
            for (name, dtype), tensor in zip(self._dtypes.items(), inputs, strict=True)
        }
        results = self.session.run(None, feeds)
        return [torch.from_numpy(result).to(inputs[0].device, torch.float32) for result in results]


class ChannelsFirst(torch.nn.Module):
    """Wraps a graph's module so that inputs and results have their channels first.

    Several results are returned as a dict, by name.
    """

    def __init__(self, run: Callable[..., Any], graph: OnnxGraph, channels_last: set[str]) -> None:
        super().__init__()
        self.run = run
        self._inputs = [value.name for value in graph.inputs]
        self._outputs = [value.name for value in graph.outputs]
        self._channels_last = channels_last

    def forward(self, *inputs: torch.Tensor) -> Any:
        if len(inputs) != len(self._inputs):
            raise ValueError(f"the model takes {self._inputs}, and was given {len(inputs)} inputs")
        results = self.run(*self._moved(self._inputs, inputs, 1, -1))
        results = self._moved(self._outputs, results, -1, 1)
        return results[0] if len(results) == 1 else dict(zip(self._outputs, results, strict=True))

    def _moved(
        self, names: list[str], tensors: Sequence[torch.Tensor], source: int, target: int
    ) -> list[torch.Tensor]:
        return [
            tensor.movedim(source, target) if name in self._channels_last else tensor
            for name, tensor in zip(names, tensors, strict=True)
        ]


def load(config: ModelConfig, device: str, translates: bool = True) -> LoadedModel:
    subject = f"model.file: {config.file}"
    graph = read_graph(Path(str(config.file)), subject)
    ndim = spatial_ndim([len(value.sizes) for value in graph.inputs], subject)
    channels_last = find_channels_last(graph)
    first = graph.inputs[0]
    space = first.sizes[1:-1] if first.name in channels_last else first.sizes[2:]
    model = _model(graph, config, device, translates, has_batch=True)
    member, proxy = ChannelsFirst(model.members[0], graph, channels_last).eval(), model.shape_proxy
    original = functools.partial(load, config, device, translates=False)
    return replace(
        model,
        members=(member,),
        ndim=ndim,
        input_shape=None if any(s.step for s in space) else tuple(s.example for s in space),
        shape_proxy=proxy and ChannelsFirst(proxy, graph, channels_last),
        original=Original(member, original) if translates else None,
    )


def load_in_own_layout(
    config: ModelConfig, device: str, translates: bool, has_batch: bool
) -> LoadedModel:
    """Load a file without reordering its axes, for a caller that knows them.

    The model returns a list of results. `has_batch` says that the first axis is the batch.
    """
    graph = read_graph(Path(str(config.file)), f"model.file: {config.file}")
    return _model(graph, config, device, translates, has_batch)


def _model(
    graph: OnnxGraph, config: ModelConfig, device: str, translates: bool, has_batch: bool
) -> LoadedModel:
    translation = Translation(graph, needs_values=translates).eval()
    model = LoadedModel(
        members=(translation,),
        digest=digest_of_files(graph.files),
        files=frozenset(graph.files),
        kind="ONNX",
        batch_size=graph.inputs[0].fixed_size(0),
        abilities=LoadedModel.abilities - {"compile"},  # its shapes are computed in numpy
    )
    if not translates:
        session = RuntimeModule(_session(config, device), graph).eval()
        return replace(model, members=(session,), shape_proxy=translation, abilities=frozenset())
    if (has_batch or model.batch_size) and translation.guard.has_one_shape:
        translation.free_sizes()
    guard = translation.guard
    return replace(model, as_exported=guard.enforced if guard.is_lifted else None)


def _session(config: ModelConfig, device: str) -> Any:
    path, subject = Path(str(config.file)), f"model.file: {config.file}"
    runtime = import_extra("onnxruntime", "onnx")
    provider, settings = _provider(device, config)
    no_provider = ModelError(
        f"{subject} is to run on {device}, but onnxruntime can't start its {provider}.\n"
        "Set `workers.device: cpu`. Or, for CUDA, replace onnxruntime by an onnxruntime-gpu "
        "that was built for this machine's CUDA."
    )
    if provider not in runtime.get_available_providers():
        raise no_provider
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # it prints each error that it also raises
    # Between tiles the cores are needed for reading and writing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = runtime.InferenceSession(
            str(path), options, providers=[(provider, settings)], enable_fallback=False
        )
    except Exception as error:
        raise ModelError(
            f"{subject} can't be loaded by onnxruntime {runtime.__version__} ({describe(error)}).\n"
            "Export it again with standard operators, or upgrade onnxruntime."
        ) from error
    if provider not in session.get_providers():  # with a library missing, it takes the CPU
        raise no_provider
    return session


def _provider(device: str, config: ModelConfig) -> tuple[str, dict[str, int]]:
    target = torch.device(device)
    settings = {"device_id": target.index or 0, "use_tf32": int(config.precision != "float32")}
    return f"{target.type.upper()}ExecutionProvider", settings if target.type == "cuda" else {}
