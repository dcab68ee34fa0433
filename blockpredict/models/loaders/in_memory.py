"""A module that is already built, as the Python API is given one."""

import copy
import itertools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from blockpredict.config.user_code import exit_as_error
from blockpredict.errors import ModelError, describe
from blockpredict.models.digest import digest_of, digest_of_state
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.model_file import first_few

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def wrap_module(module: torch.nn.Module) -> LoadedModel:
    """Make a `LoadedModel` from a copy of a module, so the caller can go on training its own."""
    if not isinstance(module, torch.nn.Module):
        raise ModelError(f"model: got a {type(module).__name__}. Give a torch.nn.Module.")
    subject = f"model: this {type(module).__name__}"
    refuse_lazy(module, subject, "Load its weights first.")
    try:
        with exit_as_error():
            member = _copy_on_cpu(_unwrapped(module))
    except Exception as error:
        raise ModelError(
            f"{subject} can't be copied ({describe(error)}).\n"
            "Remove that attribute, or give the model as `factory` and `weights`."
        ) from error
    member = ready_for_inference(member, subject)
    refuse_non_finite(member, subject)
    return LoadedModel((member,), digest_of(member, digest_of_state(member)), "torch module")


def ready_for_inference(module: torch.nn.Module, subject: str) -> torch.nn.Module:
    """Unwrap a module, and put it on the CPU, in float32 and in eval mode, in place."""
    module = _unwrapped(module)
    try:
        with exit_as_error():
            module.cpu()
            module.float()
            module.eval()
    except Exception as error:
        raise ModelError(
            f"{subject} can't be put on the CPU in eval mode ({describe(error)}).\n"
            "Give a plain torch.nn.Module, or an exported program's .pt2 as `model.file`."
        ) from error
    return module


def refuse_lazy(module: torch.nn.Module, subject: str, remedy: str) -> None:
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    if names := [name for name, tensor in tensors if is_lazy(tensor)]:
        raise ModelError(f"{subject} has lazy layers with no values: {first_few(names)}. {remedy}")


def refuse_non_finite(module: torch.nn.Module, subject: str) -> None:
    names = [
        name for name, value in module.named_parameters() if not _extremes(value).isfinite().all()
    ]
    for name, value in module.named_buffers():
        extremes = _extremes(value)
        # Other buffers, such as masks and bounds, can be infinite on purpose.
        if extremes.isnan().any() or ("running_" in name and extremes.isinf().any()):
            names.append(name)
    if names:
        raise ModelError(
            f"{subject} has NaN or infinite values in {first_few(names)}.\n"
            "Its training may have diverged: use an earlier checkpoint."
        )


def _extremes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the minimum and maximum, in one pass that allocates nothing. Any NaN shows in them."""
    if not tensor.is_floating_point() or not tensor.numel() or tensor.layout != torch.strided:
        return torch.zeros(1)
    return torch.stack(torch.aminmax(tensor.detach()))


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Remove parallel and compile wrappers, since the engine chooses devices and compiles."""
    if isinstance(module, _PARALLEL):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _copy_on_cpu(module: torch.nn.Module) -> torch.nn.Module:
    # Copied ahead of deepcopy, which would double the GPU's load, keep the gradients, and fail
    # on the computed weight that weight_norm leaves as an attribute.
    copies: dict[int, Any] = {}
    for parameter in module.parameters():
        values = parameter.detach().to("cpu", copy=True)
        copies[id(parameter)] = torch.nn.Parameter(values, requires_grad=False)
    for layer in module.modules():
        for value in itertools.chain(layer.buffers(recurse=False), vars(layer).values()):
            if isinstance(value, torch.Tensor) and id(value) not in copies:
                copies[id(value)] = value.detach().to("cpu", copy=True)
    return copy.deepcopy(module, copies)
