"""The digests that old plans hold of a model. Importing this imports torch."""

from collections.abc import Sequence
from typing import Any

from blockpredict.models.digest import Hasher, digest_of
from blockpredict.models.loaded import LoadedModel


def former_digests(model: LoadedModel) -> set[str]:
    """Return what versions 1 and 2 may have stored for this very model."""
    parts = model.digest_parts
    # They left out the settings files, and the code that was imported through `sys.path`.
    net = parts.get("weights and own code", parts.get("net", model.digest))
    if "package" not in parts:
        return {net}
    # Version 1 also hashed the source of two classes, which is kept below.
    arguments, package, hasher = parts["arguments"], parts["package"], _Version1Hasher()
    hasher.add((net, arguments, _records(package.inputs), _records(package.outputs)))
    return {digest_of(net, arguments, package.tensors_as_written), hasher.hash.hexdigest()}


class _Record:
    """Stands for an instance of one of those classes."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class _Step(_Record):
    """A `Step`, as version 1 hashed it."""


class _TensorSpec(_Record):
    """A `TensorSpec`, as version 1 hashed it."""


# Never edit this text: stored runs resume only while it hashes the same.
_SOURCES: dict[type, str] = {
    _Step: '''\
@dataclass(frozen=True)
class Step:
    """Of preprocessing or postprocessing, with the names and arguments of 0.5."""

    name: str
    arguments: dict[str, Any]
''',
    _TensorSpec: '''\
@dataclass(frozen=True)
class TensorSpec:
    name: str
    axes: tuple[str, ...]  # in the net's order
    steps: tuple[Step, ...]

    @property
    def space(self) -> tuple[str, ...]:
        """In our order. Axes with other names than z, y, x keep the package's."""
        space = [axis for axis in self.axes if axis not in (BATCH, CHANNEL)]
        return tuple(sorted(space, reverse=True) if set(space) <= set("zyx") else space)
''',
}


def _records(tensors: Sequence[Any]) -> list[_TensorSpec]:
    return [
        _TensorSpec(
            name=tensor.name,
            axes=tensor.axes,
            steps=tuple(_Step(name=s.name, arguments=s.arguments) for s in tensor.steps),
        )
        for tensor in tensors
    ]


class _Version1Hasher(Hasher):
    """Hashes the frozen text above in place of the source of those two classes."""

    def add_class(self, cls: type) -> None:
        if cls in _SOURCES:
            self.add_text(cls.__name__.removeprefix("_"))
            self.add((object,))
            self.add_text(_SOURCES[cls])
        else:
            super().add_class(cls)
