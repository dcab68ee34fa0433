"""Saving a net as a file of one fixed shape, in each way that torch can."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn


def _pt2(net: nn.Module, example: Tensor, path: Path, decomposes: bool = False) -> None:
    with warnings.catch_warnings(action="ignore"), path.open("wb") as file:
        program = torch.export.export(net, (example,))
        torch.export.save(program.run_decompositions() if decomposes else program, file)


def _onnx(net: nn.Module, example: Tensor, path: Path, dynamo: bool = True) -> None:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(net, (example,), str(path), dynamo=dynamo, verbose=False)


def _traced(net: nn.Module, example: Tensor, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.jit.trace(net, example, check_trace=False, strict=False).save(str(path))


FORMS: dict[str, Callable[[nn.Module, Tensor, Path], None]] = {
    "pt2": _pt2,
    "decomposed-pt2": functools.partial(_pt2, decomposes=True),
    "onnx": _onnx,
    "legacy-onnx": functools.partial(_onnx, dynamo=False),
    "traced": _traced,
}
