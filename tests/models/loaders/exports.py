"""Saving a torch module in each format that `model.file` takes. Each function returns the path."""

import warnings
from pathlib import Path

import numpy as np
import torch


def _arguments(example):
    return example if isinstance(example, tuple) else (example,)


def save_exported(net, example, path, dynamic=None):
    """`dynamic` maps axes to `torch.export.Dim`s, or is True for the batch and all of space."""
    inputs = _arguments(example)
    if dynamic is True:
        dynamic = dict.fromkeys([0, *range(2, inputs[0].ndim)], torch.export.Dim.AUTO)
    with warnings.catch_warnings(action="ignore"), Path(path).open("wb") as file:
        shapes = dynamic and (dynamic,) * len(inputs)
        torch.export.save(torch.export.export(net, inputs, dynamic_shapes=shapes), file)
    return path


def save_torchscript(net, example, path, freeze=False):
    """Traced on the example, or scripted if that is None."""
    with warnings.catch_warnings(action="ignore"):
        if example is None:
            script = torch.jit.script(net)
        else:
            script = torch.jit.trace(net, _arguments(example), check_trace=False, strict=False)
        (torch.jit.freeze(script) if freeze else script).save(str(path))
    return path


def save_onnx(net, example, path, dynamic=None, outputs=None, opset=18, dynamo=False):
    """`dynamic` lists axes, or is True for the batch and all of space. `dynamo` takes seconds."""
    inputs = _arguments(example)
    axes = [0, *range(2, inputs[0].ndim)] if dynamic is True else dynamic or []
    names = [f"input_{index}" for index in range(len(inputs))]
    if dynamo:
        sizes = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.AUTO),) * len(inputs)}
    else:
        sizes = {"dynamic_axes": {name: {a: f"size_{a}" for a in axes} for name in names}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net,
            inputs,
            str(path),
            input_names=names,
            output_names=outputs,
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **sizes,
        )
    return path


def save_bioimageio(
    net,
    example,
    path,
    *,
    weights="torchscript",
    architecture=None,
    axes=None,
    preprocessing=(),
    postprocessing=(),
    halo=0,
    step=2,
    expected=None,
):
    """A zip of format 0.5, written by bioimageio.spec. The unpacked files lie beside it.

    The example and the net have the layout of `axes`, such as "byxc". Steps are dicts, as in the
    YAML. A state dict needs `architecture`: (source file, name, kwargs). `expected` is the test
    output, which by default is the bare net's.
    """
    from bioimageio.spec import ValidationContext, build_description, save_bioimageio_package

    path = Path(path)
    folder = path.with_suffix("")
    folder.mkdir()
    axes = axes or "bc" + "zyx"[5 - example.ndim :]
    with torch.no_grad():
        result = net(example.float())
    np.save(folder / "input.npy", example.numpy())
    np.save(folder / "output.npy", result.numpy() if expected is None else expected)

    def described(letter, sizes, is_output):
        size, given = sizes[axes.index(letter)], example.shape[axes.index(letter)]
        if letter == "b":
            return {"type": "batch"}
        if letter == "c":
            return {"type": "channel", "channel_names": [f"c{index}" for index in range(size)]}
        if not is_output:
            least = 2 * halo // step * step + step + given % step
            return {"type": "space", "id": letter, "size": {"min": least, "step": step}}
        reference = {"tensor_id": "raw", "axis_id": letter, "offset": size - given}
        return {"type": "space", "id": letter, "size": reference} | ({"halo": halo} if halo else {})

    content = {
        "type": "model",
        "format_version": "0.5.4",
        "name": "A test model",
        "description": "Made by a test.",
        "license": "MIT",
        "inputs": [
            {
                "id": "raw",
                "axes": [described(letter, example.shape, False) for letter in axes],
                "test_tensor": {"source": "input.npy"},
                "preprocessing": list(preprocessing),
            }
        ],
        "outputs": [
            {
                "id": "prediction",
                "axes": [described(letter, result.shape, True) for letter in axes],
                "test_tensor": {"source": "output.npy"},
                "postprocessing": list(postprocessing),
            }
        ],
        "weights": {weights: _save_weights(net, example, folder, weights, architecture, axes)},
    }
    with ValidationContext(root=folder, perform_io_checks=False) as context:
        package = build_description(content, context=context)
        assert not package.validation_summary.errors, package.validation_summary.errors
        return save_bioimageio_package(package, output_path=path)


def _save_weights(net, example, folder, weights, architecture, axes):
    version = {"pytorch_version": torch.__version__.partition("+")[0]}
    if weights == "torchscript":
        save_torchscript(net, example.float(), folder / "weights.pt")
        return {"source": "weights.pt", **version}
    if weights == "onnx":
        dynamic = [index for index, letter in enumerate(axes) if letter != "c"]
        save_onnx(net, example.float(), folder / "weights.onnx", dynamic)
        return {"source": "weights.onnx", "opset_version": 18}
    source, name, kwargs = architecture
    (folder / "architecture.py").write_bytes(Path(source).read_bytes())
    torch.save(net.state_dict(), folder / "weights.pt")
    built = {"source": "architecture.py", "callable": name, "kwargs": kwargs}
    return {"source": "weights.pt", "architecture": built, **version}
