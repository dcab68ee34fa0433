"""A .pt2 file, as `torch.export.save` writes it."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError, describe
from blockpredict.models.digest import digest_of_files
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.loaders.in_memory import refuse_non_finite
from blockpredict.models.loaders.pytorch.frozen_sizes import free_sizes
from blockpredict.models.loaders.pytorch.recomposing import recompose
from blockpredict.models.loaders.pytorch.training_mode import Call, refuse_training_mode
from blockpredict.models.loaders.sizes import ShapeGuard, Sizes, spatial_ndim


class Exported(torch.nn.Module):
    """An exported program as an ordinary module: it can be moved, cast and given any batch.

    A program of one shape takes other sizes too.
    """

    def __init__(self, program: ExportedProgram, examples: list[Any]) -> None:
        super().__init__()
        tensors = [example for example in examples if isinstance(example, torch.Tensor)]
        self.guard = ShapeGuard([[_sizes(size) for size in tensor.shape] for tensor in tensors])
        self.guard.is_lifted = self.guard.has_one_shape
        self.least_batch, self._largest_batch = _bounds(tensors[0].shape[0], program)
        self._structure = program.call_spec.in_spec
        self._fixed_arguments = {
            index: example
            for index, example in enumerate(examples)
            if not isinstance(example, torch.Tensor)
        }
        self.program = program.module(check_guards=not self.guard.is_lifted)
        vars(self.program)["validate_inputs"] = not self.guard.is_lifted
        for refusal in ("train", "eval"):  # torch replaces both by functions that raise
            vars(self.program).pop(refusal, None)
        for module in list(self.program.modules()):
            if isinstance(module, GraphModule):
                _register_constants(module)
                if self.guard.is_lifted:
                    recompose(module)
                _follow_input(module, tensors[0].dtype)
                if self.guard.is_lifted:
                    free_sizes(module)

    def forward(self, *inputs: torch.Tensor) -> Any:
        self.guard.check([tensor.shape for tensor in inputs])
        if self._largest_batch is None or len(inputs[0]) <= self._largest_batch:
            return self._run(*inputs)
        parts = zip(*(tensor.split(self._largest_batch) for tensor in inputs), strict=True)
        return pytree.tree_map(_joined, *(self._run(*part) for part in parts))

    def _run(self, *inputs: torch.Tensor) -> Any:
        leaves: list[Any] = list(inputs)
        for index, value in self._fixed_arguments.items():
            leaves.insert(index, value)
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self.program(*args, **kwargs)


def load(config: ModelConfig, device: str) -> LoadedModel:
    path, subject = Path(str(config.file)), f"model.file: {config.file}"
    with _quietly():
        program = _read(path, subject)
        refuse_training_mode(_calls(program), subject)
        examples = _example_inputs(program)
        tensors = [example for example in examples if isinstance(example, torch.Tensor)]
        ndim = spatial_ndim([tensor.ndim for tensor in tensors], subject)
        if types := [tensor.dtype for tensor in tensors if not tensor.is_floating_point()]:
            raise ModelError(f"{subject} takes {types[0]}. Export it with a float32 example.")
        member = Exported(program, examples).float().eval()
    refuse_non_finite(member, subject)
    batch, _, *space = member.guard.declared[0]
    any_batch = batch.step == 1 and member.least_batch <= 2 and _runs_on_one_sample(member)
    return LoadedModel(
        members=(member,),
        digest=digest_of_files([path]),
        files=frozenset([path]),
        kind="exported program",
        ndim=ndim,
        input_shape=tuple(sizes.example for sizes in space),
        batch_size=None if any_batch else batch.example,
        as_exported=member.guard.enforced if member.guard.is_lifted else None,
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch.export, which logs whole tracebacks and warns about its own internals."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _read(path: Path, subject: str) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(_on_cpu(file))
    except Exception as error:
        raise ModelError(
            f"{subject} can't be read by torch {torch.__version__} ({describe(error)}).\n"
            "Save it again with `torch.export.save`, in this version of torch."
        ) from error


def _on_cpu(file: IO[bytes]) -> IO[bytes]:
    """Return the archive with every device replaced by the CPU.

    `torch.export.load` has no map_location, and a login node has no GPU.
    """
    moved = False

    def move(entry: dict[str, Any]) -> dict[str, Any]:
        nonlocal moved
        if entry.keys() == {"type", "index"} and entry["type"] not in ("cpu", "meta"):
            moved = True
            return {"type": "cpu", "index": None}
        return entry

    with zipfile.ZipFile(file) as archive:
        documents = {
            name: json.loads(archive.read(name), object_hook=move)
            for name in archive.namelist()
            if name.endswith(".json") and "extra" not in Path(name).parts[1:2]
        }
        if moved:
            file = io.BytesIO()
            with zipfile.ZipFile(file, "w") as copy:
                for name in archive.namelist():
                    copy.writestr(name, _member_on_cpu(archive, name, documents))
    file.seek(0)
    return file


def _member_on_cpu(archive: zipfile.ZipFile, name: str, documents: dict[str, Any]) -> bytes:
    if name in documents:
        return json.dumps(documents[name]).encode()
    content = archive.read(name)
    if not content or not name.endswith(".pt"):
        return content
    saved = io.BytesIO()
    torch.save(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False), saved)
    return saved.getvalue()


def _calls(program: ExportedProgram) -> Iterator[Call]:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if schema := getattr(node.target, "_schema", None):
                names = (argument.name for argument in schema.arguments)
                yield schema.name, dict(zip(names, node.args, strict=False)) | node.kwargs


def _example_inputs(program: ExportedProgram) -> list[Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    return [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta["val"]
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]


def _sizes(size: int | torch.SymInt) -> Sizes:
    """Return the sizes that an axis accepts. A dynamic one is `step * symbol + constant`."""
    if isinstance(size, int):
        return Sizes(size)
    expression = size.node.expr
    step = sum(int(expression.coeff(symbol)) for symbol in expression.free_symbols)
    return Sizes(int(size.node.hint), step)


def _bounds(size: int | torch.SymInt, program: ExportedProgram) -> tuple[int, int | None]:
    bounds = None if isinstance(size, int) else program.range_constraints.get(size.node.expr)
    if bounds is None:
        return 0, None
    return int(bounds.lower), int(bounds.upper) if bounds.upper < 2**31 else None


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else parts[0]


def _register_constants(module: GraphModule) -> None:
    """Turn plain tensor attributes into buffers, so that `.to()` moves them."""
    for node in module.graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        owner = module.get_submodule(path)
        if isinstance(vars(owner).get(name), torch.Tensor):
            owner.register_buffer(name, vars(owner).pop(name))


def _follow_input(module: GraphModule, exported_dtype: torch.dtype) -> None:
    """Replace the device and the dtype that the export baked in by those of the input."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    first = next((n for n in inputs if isinstance(n.meta.get("val"), torch.Tensor)), None)
    if first is None:
        return
    with graph.inserting_after(inputs[-1]):
        device = graph.call_function(getattr, (first, "device"))
        dtype = graph.call_function(getattr, (first, "dtype"))

    def followed(value: Any, node: Node) -> Any:
        if isinstance(value, torch.device):
            return device
        # Coordinates counted in 16 bits would be wrong, not merely rounded.
        return dtype if value is exported_dtype and "arange" not in str(node.target) else value

    for node in list(graph.nodes):
        if "_assert_tensor_metadata" in str(node.target):
            graph.erase_node(node)
        elif isinstance(node.target, torch._ops.OpOverload):
            node.args = tuple(followed(value, node) for value in node.args)
            node.kwargs = {name: followed(value, node) for name, value in node.kwargs.items()}
    module.recompile()


def _runs_on_one_sample(member: Exported) -> bool:
    """Test on the meta device whether the program runs with a batch of 1.

    Its declared range does not tell: torch records a minimum of 2 for most batches that may be 1.
    """
    tensors = dict(member.named_parameters()) | dict(member.named_buffers())
    state = {name: tensor.to("meta") for name, tensor in tensors.items()}
    inputs = tuple(
        torch.empty(1, *(sizes.example for sizes in shape[1:]), device="meta")
        for shape in member.guard.declared
    )
    try:
        torch.func.functional_call(member, state, inputs)
    except Exception:
        return False
    return True
