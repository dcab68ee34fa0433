"""A bioimage.io package: its net, between its own preprocessing and postprocessing."""

import functools
import hashlib
import importlib
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from blockpredict.config import ModelConfig, is_url
from blockpredict.errors import ConfigError, ModelError, describe
from blockpredict.models.digest import digest_of
from blockpredict.models.loaded import LoadedModel, Original
from blockpredict.models.loaders.bioimageio import is_description
from blockpredict.models.loaders.bioimageio.description import (
    BATCH,
    CHANNEL,
    Description,
    TensorSpec,
    given_inputs,
    read_description,
)
from blockpredict.models.loaders.bioimageio.processing import StepBuilder
from blockpredict.models.loaders.pytorch import torchscript
from blockpredict.models.loaders.pytorch.factory import load_factory
from blockpredict.models.recipe import Recipe

# TorchScript first: a state dict's architecture often imports its authors' own library.
_WEIGHT_FORMATS = ("torchscript", "pytorch_state_dict", "onnx")


class Packaged(torch.nn.Module):
    """A package's net with its preprocessing and postprocessing, as one module.

    It takes raw values shaped (batch, channel, [z,] y, x). The steps run in float32, whatever the
    net is cast to.
    """

    def __init__(
        self, net: Callable[..., Any], package: Description, steps: StepBuilder, native: bool
    ) -> None:
        """Wrap a net. An omitted input is passed as None if it is `native`, and else skipped."""
        super().__init__()
        self._native = native
        self.net = net
        self._inputs = [(tensor, steps.operations(tensor)) for tensor in package.inputs]
        self._outputs = [(tensor, steps.operations(tensor)) for tensor in package.outputs]

    def forward(self, *inputs: torch.Tensor) -> Any:
        fed = given_inputs([tensor for tensor, _ in self._inputs], len(inputs))
        values = {tensor.name: x for tensor, x in zip(fed, inputs, strict=True)}
        dtype = next((weight.dtype for weight in self.parameters()), torch.float32)
        arguments: list[torch.Tensor | None] = []
        for tensor, operations in self._inputs:
            if tensor.name not in values:
                arguments += [None] * self._native
                continue
            x = values[tensor.name].float()
            for operation in operations:
                x = operation(x)
            arguments.append(_in_own_layout(x.to(dtype), tensor))

        results = {}
        given = _as_list(self.net(*arguments))
        if len(given) < len(self._outputs):
            raise ValueError(f"the net returns {len(given)} of {len(self._outputs)} listed outputs")
        for y, (tensor, operations) in zip(given, self._outputs, strict=False):
            y = _in_our_layout(y, tensor).float()
            for operation in operations:
                y = operation(y)
            results[tensor.name] = y
        return results if len(results) > 1 else results.popitem()[1]


def load(config: ModelConfig, device: str, translates: bool = True) -> LoadedModel:
    path, subject = Path(str(config.file)), f"model.file: {config.file}"
    with _description_file(path, subject) as file:
        package = read_description(file, subject)
        steps = StepBuilder(package.inputs, subject)
        for tensor in package.inputs + package.outputs:
            steps.operations(tensor)  # refuses a step before the weights are loaded
        net, settings = _load_net(package, file.parent, config, device, subject, translates)
    native = net.kind != "ONNX"
    member = Packaged(net.members[0], package, steps, native).eval()
    original = functools.partial(load, config, device, translates=False)
    return LoadedModel(
        members=(member,),
        digest=digest_of(net.digest, settings, package.tensors_as_written),
        digest_parts={
            **net.digest_parts,
            "net": net.digest,
            "arguments": settings,
            "package": package,
        },
        kind=f"bioimage.io package ({net.kind})",
        files=frozenset(filter(Path.exists, {path, file, *net.files})),  # not what was unpacked
        ndim=len(package.input_shape),
        input_shape=package.input_shape,
        batch_size=package.batch_size or net.batch_size,
        recipe=Recipe(
            pads=lambda count: [tensor.pad for tensor in given_inputs(package.inputs, count)],
            context=package.context,
            voxel_sides=package.voxel_sides,
        ),
        shape_proxy=net.shape_proxy and Packaged(net.shape_proxy, package, steps, native),
        abilities=net.abilities,
        as_exported=net.as_exported,
        original=Original(member, original) if translates and not native else None,
        normalizes=True,
        preprocessing=steps.statistics if steps.statistics.measures else None,
    )


@contextmanager
def _description_file(path: Path, subject: str) -> Iterator[Path]:
    if path.is_dir():
        yield min(file for file in path.iterdir() if is_description(file.name))
    elif not zipfile.is_zipfile(path):
        yield path
    else:
        with tempfile.TemporaryDirectory(prefix="blockpredict-", ignore_cleanup_errors=True) as to:
            try:
                with zipfile.ZipFile(path) as archive:
                    archive.extractall(to)
            except Exception as error:
                raise ModelError(
                    f"{subject} can't be unpacked ({describe(error)}).\n"
                    "Download it again, or unpack it yourself and give the folder."
                ) from error
            found = (file for file in Path(to).rglob("*.yaml") if is_description(file.name))
            yield min(found, key=lambda file: (len(file.parts), file))


def _load_net(
    package: Description,
    folder: Path,
    config: ModelConfig,
    device: str,
    subject: str,
    translates: bool,
) -> tuple[LoadedModel, dict[str, Any]]:
    """Load the package's net. Return it and the arguments that it was built with."""
    usable = [name for name in _WEIGHT_FORMATS if name in package.weights]
    if not usable:
        raise ModelError(
            f"{subject} has weights only for {', '.join(package.weights)}. "
            f"Add weights for one of {', '.join(_WEIGHT_FORMATS)}; tf2onnx converts TensorFlow's."
        )
    if not torchscript.is_available():
        usable.sort(key="torchscript".__eq__)
    name = next((n for n in usable if not is_url(package.weights[n]["source"])), usable[0])
    entry = package.weights[name]
    weights = _packaged_file(entry, folder, subject)
    architecture = entry.get("architecture", {})
    origin = _packaged_file(architecture, folder, subject) if "source" in architecture else None
    arguments = architecture.get("kwargs", {})
    in_file = config.model_copy(update={"file": weights})
    try:
        if name == "torchscript":
            return torchscript.load(in_file, device), arguments
        if name == "onnx":
            onnx_model = importlib.import_module("blockpredict.models.loaders.onnx.model")
            has_batch = package.inputs[0].axes[0] == BATCH
            return onnx_model.load_in_own_layout(in_file, device, translates, has_batch), arguments
        factory = f"{origin or architecture['import_from']}:{architecture['callable']}"
        built = ModelConfig(factory=factory, args=arguments, weights=(weights,))
        return load_factory(built, entry.get("strict", True)), arguments
    except (ConfigError, ModelError) as error:
        # Without the inner key, which the user did not write.
        cause = str(error).partition(": ")[2].replace(f"{folder}/", "")
        raise ModelError(f"{subject} has {name} weights that can't be used: {cause}") from error


def _packaged_file(entry: dict[str, Any], folder: Path, subject: str) -> str:
    source = entry["source"]
    if is_url(source) or not (folder / source).is_file():
        raise ModelError(
            f"{subject} needs {source}, which is not in the package, and nothing is downloaded.\n"
            "Get the whole package as a zip, from bioimage.io or with `bioimageio package`."
        )
    if expected := entry.get("sha256"):
        with (folder / source).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected.lower():
                raise ModelError(
                    f"{subject} lists another sha256 for {source} than that file has. "
                    "Download the package again, or correct the description."
                )
    return str(folder / source)


def _as_list(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    return list(result.values() if isinstance(result, dict) else result)


def _in_own_layout(x: torch.Tensor, tensor: TensorSpec) -> torch.Tensor:
    ours = [BATCH, CHANNEL, *tensor.space]
    for axis in (CHANNEL, BATCH):
        if axis not in tensor.axes:
            if (size := x.shape[ours.index(axis)]) != 1:
                raise ValueError(f"`{tensor.name}` has no {axis} axis, and was given one of {size}")
            x = x.squeeze(ours.index(axis))
            ours.remove(axis)
    return x.permute([ours.index(axis) for axis in tensor.axes])


def _in_our_layout(y: torch.Tensor, tensor: TensorSpec) -> torch.Tensor:
    own = list(tensor.axes)
    for axis in (CHANNEL, BATCH):
        if axis not in own:
            y = y.unsqueeze(0)
            own.insert(0, axis)
    return y.permute([own.index(axis) for axis in (BATCH, CHANNEL, *tensor.space)])
