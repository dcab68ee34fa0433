"""What a bioimage.io description says, in one form for versions 0.4 and 0.5 of its format.

The library's own conversion from 0.4 is not used: it rejects metadata that 0.4 allowed.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blockpredict.errors import ModelError, describe, import_extra

BATCH, CHANNEL = "batch", "channel"

_LETTERS = {"b": BATCH, "c": CHANNEL, "i": "index", "t": "time"}


@dataclass(frozen=True)
class Step:
    """One step of preprocessing or postprocessing, with the name and arguments of format 0.5."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a package."""

    name: str
    axes: tuple[str, ...]  # in the net's order
    steps: tuple[Step, ...]
    optional: bool = False
    pad: str | None = None  # an `input.pad`, where there is one that does the same

    @property
    def space(self) -> tuple[str, ...]:
        """The spatial axes, in z, y, x order. Axes with other names keep the package's order."""
        space = [axis for axis in self.axes if axis not in (BATCH, CHANNEL)]
        return tuple(sorted(space, reverse=True) if set(space) <= set("zyx") else space)


@dataclass(frozen=True)
class Description:
    """The parts of a package's description that are needed to run it."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    input_shape: tuple[int, ...]
    context: tuple[int, ...] | None
    voxel_sides: tuple[tuple[float, str], ...]  # that the file names, with their units
    batch_size: int | None
    weights: dict[str, dict[str, Any]]  # by format
    tensors_as_written: str  # JSON, without the defaults that a version of the library adds


def given_inputs(inputs: Sequence[TensorSpec], count: int) -> list[TensorSpec]:
    """Return the inputs that `count` volumes fill: the required ones, and the first optional."""
    optional = [tensor for tensor in inputs if tensor.optional]
    if not 0 <= (missing := len(inputs) - count) <= len(optional):
        names = [f"{t.name} (optional)" if t.optional else t.name for t in inputs]
        raise ValueError(f"the package takes {names}, and was given {count} inputs")
    return [tensor for tensor in inputs if tensor not in optional[len(optional) - missing :]]


def read_description(path: Path, subject: str) -> Description:
    content, tensors_as_written = _validated(path, subject)
    if content.get("run_mode"):
        raise ModelError(
            f"{subject} needs the run mode `{content['run_mode']['name']}`, which is another "
            "program's. Give its weights alone, as `model.file` or `model.weights`."
        )
    if content["format_version"].startswith("0.4"):
        content = _as_version_5(content)
    inputs = [_tensor_spec(tensor, "preprocessing", subject) for tensor in content["inputs"]]
    outputs = [_tensor_spec(tensor, "postprocessing", subject) for tensor in content["outputs"]]
    space = inputs[0].space
    for tensor in inputs + outputs:
        if len(space) not in (2, 3) or tensor.space != space:
            raise ModelError(
                f"{subject} has a tensor `{tensor.name}` with the axes {', '.join(tensor.axes)}. "
                "Choose a package whose tensors are all images with the same 2 or 3 spatial axes."
            )
    first = content["inputs"][0]
    axes = {axis["id"]: axis for axis in first["axes"]}
    context = tuple(_context(axes[name], content["outputs"]) for name in space)
    tested = _tested_sizes(first, path.parent)
    return Description(
        inputs,
        outputs,
        input_shape=tuple(
            _input_size(axes[name], content["inputs"], tested.get(name), margin)
            for name, margin in zip(space, context, strict=True)
        ),
        context=context if _has_halo(content["outputs"]) else None,
        voxel_sides=_voxel_sides([axes[name] for name in space]),
        batch_size=axes[BATCH].get("size") if BATCH in axes else 1,
        weights=content["weights"],
        tensors_as_written=tensors_as_written,
    )


def _validated(path: Path, subject: str) -> tuple[dict[str, Any], str]:
    """Return the description with its defaults, and the text of its inputs and outputs."""
    spec = import_extra("bioimageio.spec", "bioimageio")
    try:
        content = spec.utils.read_yaml(path)
        tensors = [content.get("inputs"), content.get("outputs")]
        as_written = json.dumps(tensors, sort_keys=True, default=str)
        for tensor in content.get("inputs") or ():
            tensor.pop("output_of", None)  # validating it would download that other model
        context = spec.ValidationContext(
            root=path.parent, perform_io_checks=False, log_warnings=False
        )
        model = spec.build_description(content, context=context)
    except Exception as error:
        raise ModelError(
            f"{subject} is not a bioimage.io description ({describe(error)}). "
            "Give the package's zip, its folder or its rdf.yaml."
        ) from error
    if isinstance(model, spec.InvalidDescr):
        errors = [
            f"  {'.'.join(map(str, error.loc))}: {error.msg.splitlines()[0][:200]}"
            for error in model.validation_summary.errors[:3]
        ]
        raise ModelError(
            "\n".join([f"{subject} is not a valid bioimage.io description:", *errors])
            + "\nFix it. If it is valid elsewhere, run: pip install --upgrade bioimageio.spec"
        )
    if model.type != "model":
        raise ModelError(f"{subject} describes a {model.type}. Give a package of type `model`.")
    return dict(model.model_dump(mode="json", exclude_none=True)), as_written


def _tensor_spec(tensor: dict[str, Any], processing: str, subject: str) -> TensorSpec:
    for axis in tensor["axes"]:
        if axis["type"] not in (BATCH, CHANNEL, "space"):
            raise ModelError(
                f"{subject} has a tensor `{tensor['id']}` with an axis of type {axis['type']}. "
                "Choose a package whose axes are all batch, channel or space."
            )
    names = {a["id"]: a["id"] if a["type"] == "space" else a["type"] for a in tensor["axes"]}
    steps = []
    for step in tensor[processing]:
        arguments = dict(step.get("kwargs", {}))
        if "axis" in arguments:
            arguments["axis"] = names.get(arguments["axis"], arguments["axis"])
        if "axes" in arguments:
            arguments["axes"] = [names.get(axis, axis) for axis in arguments["axes"]]
        steps.append(Step(step["id"], arguments))
    optional, pad = tensor.get("optional", False), tensor.get("pad")
    return TensorSpec(
        tensor["id"], tuple(names.values()), tuple(steps), optional, _padding(pad) if pad else None
    )


def _voxel_sides(axes: Sequence[dict[str, Any]]) -> tuple[tuple[float, str], ...]:
    """Return the voxel's sides along z, y, x or along y, x. A scale with no unit says nothing."""
    for named in (axes, axes[-2:]):
        if all("unit" in axis for axis in named):
            return tuple((axis["scale"], axis["unit"]) for axis in named)
    return ()


def _padding(pad: dict[str, Any]) -> str:
    if pad["mode"] != "constant":
        return str(pad["mode"])
    return f"the constant {pad['value']}" if pad["value"] else "zeros"


def _has_halo(outputs: list[dict[str, Any]]) -> bool:
    return any(axis.get("halo") for output in outputs for axis in output["axes"])


def _context(axis: dict[str, Any], outputs: list[dict[str, Any]]) -> int:
    """Return an axis's context in input voxels: the halo plus what the net itself crops."""
    margins = [0.0]
    for other in (a for output in outputs for a in output["axes"] if a["id"] == axis["id"]):
        offset = other["size"].get("offset", 0) if isinstance(other["size"], dict) else 0
        voxels = other.get("halo", 0) - offset / 2
        margins.append(voxels * other.get("scale", 1) / axis.get("scale", 1))
    return math.ceil(round(max(margins), 6))


def _tested_sizes(tensor: dict[str, Any], folder: Path) -> dict[str, int]:
    try:
        shape = np.load(folder / tensor["test_tensor"]["source"], mmap_mode="r").shape
        return {axis["id"]: size for axis, size in zip(tensor["axes"], shape, strict=True)}
    except (KeyError, OSError, ValueError, EOFError):  # a package need not come with it
        return {}


def _input_size(
    axis: dict[str, Any], inputs: list[dict[str, Any]], tested: int | None, context: int
) -> int:
    """Choose the tile's size along an axis.

    The test input's size is preferred: there a net that is not local returns what its authors saw.
    """
    size = axis["size"]
    if isinstance(size, int):
        return size
    if "tensor_id" in size:
        tensor = next(tensor for tensor in inputs if tensor["id"] == size["tensor_id"])
        other = next(other for other in tensor["axes"] if other["id"] == size["axis_id"])
        referred = _input_size(other, inputs, None, context)
        return tested or int(referred * other["scale"] / axis["scale"] + size["offset"])
    least, step = size["min"], size["step"]
    wanted = tested if tested and tested > 2 * context else max(4 * context, 64)
    return int(least + max(0, math.ceil((wanted - least) / step)) * step)


def _as_version_5(content: dict[str, Any]) -> dict[str, Any]:
    inputs = [
        {
            "id": tensor["name"],
            "axes": _input_axes(tensor),
            "test_tensor": {"source": test},
            "preprocessing": [_cast(tensor), *_steps(tensor, "preprocessing")],
        }
        for tensor, test in zip(content["inputs"], content["test_inputs"], strict=False)
    ]
    outputs = [
        {
            "id": tensor["name"],
            "axes": _output_axes(tensor),
            "postprocessing": [*_steps(tensor, "postprocessing"), _cast(tensor)],
        }
        for tensor in content["outputs"]
    ]
    weights = content["weights"]
    if entry := weights.get("pytorch_state_dict"):
        in_file = ":" in entry["architecture"]
        origin, _, name = entry["architecture"].rpartition(":" if in_file else ".")
        entry["architecture"] = {
            "source" if in_file else "import_from": origin,
            "callable": name,
            "kwargs": entry["kwargs"],
        }
    return {"inputs": inputs, "outputs": outputs, "weights": weights}


def _axis(letter: str, **details: Any) -> dict[str, Any]:
    return {"id": _LETTERS.get(letter, letter), "type": _LETTERS.get(letter, "space"), **details}


def _input_axes(tensor: dict[str, Any]) -> list[dict[str, Any]]:
    sizes = shape = tensor["shape"]
    if isinstance(shape, dict):
        pairs = zip(shape["min"], shape["step"], strict=True)
        sizes = [{"min": least, "step": step} if step else least for least, step in pairs]
    return [
        _axis(letter, size=None if letter == "b" and isinstance(size, dict) else size)
        for letter, size in zip(tensor["axes"], sizes, strict=True)
    ]


def _output_axes(tensor: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert an output's axes from format 0.4 to 0.5.

    In 0.4 a size is the input's times `scale`, plus twice `offset`. In 0.5 `scale` is the voxel's.
    """
    count = len(tensor["axes"])
    shape = tensor["shape"] if isinstance(tensor["shape"], dict) else {}
    return [
        _axis(letter, halo=halo, scale=1 / (scale or 1), size={"offset": 2 * offset})
        for letter, halo, scale, offset in zip(
            tensor["axes"],
            tensor.get("halo", [0] * count),
            shape.get("scale", [1] * count),
            shape.get("offset", [0] * count),
            strict=True,
        )
    ]


def _cast(tensor: dict[str, Any]) -> dict[str, Any]:
    return {"id": "ensure_dtype", "kwargs": {"dtype": tensor["data_type"]}}


def _steps(tensor: dict[str, Any], processing: str) -> list[dict[str, Any]]:
    steps = []
    for step in tensor[processing]:
        name, arguments = step["name"], dict(step.get("kwargs", {}))
        letters = arguments.get("axes")
        if letters is not None:
            arguments["axes"] = [_LETTERS.get(letter, letter) for letter in letters]
        if arguments.get("mode") == "fixed":
            name = f"fixed_{name}"
        # Lists of values run along the one axis that `axes` leaves out.
        others = [letter for letter in tensor["axes"] if letter not in f"b{letters}"]
        if letters is not None and len(others) == 1:
            arguments["axis"] = _LETTERS.get(others[0], others[0])
        steps.append({"id": name, "kwargs": arguments})
    return steps
