"""The types of the config's values, such as paths and durations, and the base of its sections."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    Tag,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import PydanticKnownError

from blockpredict import tables
from blockpredict.config.arguments import texts_in
from blockpredict.config.quantities import DURATION_FORM, SIZE_FORM, parse_duration, parse_memory
from blockpredict.storage.locations import is_url


def without_scheme(path: str) -> str:
    """Return a path without `file://`, and without the scheme that names its format."""
    for row in tables.FORMATS.values():
        path = path.removeprefix(row.scheme or "")
    return path.removeprefix("file://")


def _resolve_path(path: str, info: ValidationInfo) -> str:
    if not path.strip():
        raise ValueError("is empty; give a path")
    if re.match(r"\$[{\w]", path):
        raise ValueError("starts with a shell variable; write the path out, or pass it with --set")
    if path[0] in "\u2018\u201c\u201e":
        raise ValueError("is in curly quotes; use straight ones, or none")
    local = without_scheme(path)
    if not local.strip():
        raise ValueError("has only a prefix; add a path")
    path = path if is_url(local) else local
    if is_url(path):
        return path.rstrip("/")
    try:
        encoded = os.fsencode(path)
    except UnicodeError:
        raise ValueError("can't be spelt in this locale; set LC_ALL=C.UTF-8") from None
    if b"\0" in encoded or max(map(len, encoded.split(b"/"))) > 255:
        raise ValueError("is not a possible path: a name has over 255 bytes, or a null character")
    folder = (info.context or {}).get("folder") or Path.cwd()
    joined = Path(folder, os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~unknown)
    # Only the file system knows where `..` leads after a symbolic link.
    return str(_as_on_disk(joined.resolve() if ".." in joined.parts else joined))


def _as_on_disk(path: Path) -> Path:
    """Return the path in the Unicode form that exists on disk.

    An accent is one character or two, which look the same; a Mac may have typed either.
    """
    if str(path).isascii() or os.path.lexists(path):
        return path
    parent = _as_on_disk(path.parent)
    names = [path.name, *(unicodedata.normalize(form, path.name) for form in ("NFC", "NFD"))]
    return parent / next((name for name in names if os.path.lexists(parent / name)), path.name)


def _resolve_factory(factory: str, info: ValidationInfo) -> str:
    source, _, name = factory.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError("must be `file.py:name` or `package.module:name`")
    return f"{_resolve_path(source, info)}:{name}" if source.endswith(".py") else factory


def _default_workdir(given: str | None, info: ValidationInfo) -> str | None:
    """Return the config's folder, if `args` name files there and no others in the current one."""
    folder = (info.context or {}).get("folder")
    if given or not folder:
        return given
    paths = [text for _, text in texts_in(info.data.get("args")) if text[0] != "/"]
    here, there = _existing(paths, Path.cwd()), _existing(paths, folder)
    return str(folder) if there and here.items() <= there.items() else None


def _existing(paths: list[str], folder: Path) -> dict[str, Path]:
    return {path: (folder / path).resolve() for path in paths if os.path.exists(folder / path)}  # noqa: PTH110 (Path's raises on long text)


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _one_or_list(value: Any) -> str:
    return "list" if isinstance(value, list | tuple) else "one"


def without_list_of_one(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def as_mapping(value: Any) -> Any:
    return {"path": value} if isinstance(value, str | os.PathLike) else value


def as_letters(value: Any) -> Any:
    return tuple(value) if isinstance(value, str) and re.fullmatch("[tczyx]+", value) else value


def empty_if_none(value: Any) -> Any:
    """Treat None as an empty section. YAML reads one whose keys are all commented out as None."""
    return {} if value is None else value


def one_of(name: Any, choices: Sequence[str]) -> Any:
    """Refuse any other value, as pydantic would for a `Literal`."""
    if name not in choices:
        expected = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise PydanticKnownError("literal_error", {"expected": expected})
    return name


def _checked_duration(value: Any) -> str:
    parse_duration(str(value))
    return str(value)


def _checked_memory(value: Any) -> str:
    parse_memory(str(value))
    return str(value)


def _plain_data(value: Any) -> Any:
    """Convert a value to JSON types, as workers will read it from the plan, or refuse it."""
    if isinstance(value, list | tuple):
        return [_plain_data(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain_data(item) for key, item in value.items()}
    if value is None or (isinstance(value, str | int | float) and value == value):  # not NaN
        return value
    raise ValueError(
        f"holds {value!r:.60}; use only numbers, text, lists and mappings with text keys, "
        "and build anything else in the factory"
    )


def _one_line(value: str) -> str:
    if not value or re.search(r"[\x00-\x1f]", value):
        raise ValueError("must be one line of text")
    return value


def _distinct_ends(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] == ends[1]:
        raise ValueError("must have two different ends, such as [0, 1]")
    return ends


def _distinct_channels(vectors: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    channels = [channel for own in vectors.values() for channel in own]
    if len(set(channels)) < len(channels):
        raise ValueError("names a channel twice; each can point along only one axis")
    return vectors


def _not_zero(offset: tuple[int, ...]) -> tuple[int, ...]:
    if not any(offset):
        raise ValueError("joins a voxel to itself; give an offset such as [0, -1, 0]")
    return offset


def _each_axis_once(names: tuple[str, ...]) -> tuple[str, ...]:
    if names and sorted(names) not in (["x", "y"], ["x", "y", "z"]):
        raise ValueError("must name y, x and, for a 3D net, z, once each, such as [x, y, z]")
    return names


T = TypeVar("T")
OneOrList = Annotated[
    Annotated[T, Tag("one")] | Annotated[tuple[T, ...], Field(min_length=1), Tag("list")],
    Discriminator(_one_or_list),
]
Arguments = Annotated[dict[str, Any], BeforeValidator(empty_if_none), AfterValidator(_plain_data)]
Location = Annotated[str, BeforeValidator(_as_text), AfterValidator(_resolve_path)]
Factory = Annotated[str, AfterValidator(_resolve_factory), WithJsonSchema({"pattern": ".:."})]
Workdir = Annotated[Location | None, AfterValidator(_default_workdir), Field(validate_default=True)]
Duration = Annotated[str, BeforeValidator(_checked_duration), WithJsonSchema(DURATION_FORM)]
Memory = Annotated[str, BeforeValidator(_checked_memory), WithJsonSchema(SIZE_FORM)]
Line = Annotated[str, AfterValidator(_one_line)]
Range = Annotated[tuple[float, float], AfterValidator(_distinct_ends)]
Channels = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(as_list), Field(min_length=1)]
Times = NonNegativeInt | Literal["all"] | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
PER_AXIS = Field(min_length=2, max_length=3)
Shape = Annotated[tuple[PositiveInt, ...], PER_AXIS]
Neighbor = Annotated[tuple[int, ...], PER_AXIS, AfterValidator(_not_zero)]
Flips = Annotated[
    tuple[Literal["z", "y", "x"], ...],
    BeforeValidator(as_letters),
    AfterValidator(lambda names: tuple(name for name in "zyx" if name in names)),
]
AxisOrder = Annotated[tuple[str, ...], BeforeValidator(as_letters), AfterValidator(_each_axis_once)]
Vectors = Annotated[dict[Literal["z", "y", "x"], Channels], AfterValidator(_distinct_channels)]
Planes = Annotated[
    tuple[Literal["yx", "zx", "zy"], ...],
    BeforeValidator(as_list),
    AfterValidator(lambda names: tuple(name for name in ("yx", "zx", "zy") if name in names)),
]
Activation = Literal["none", "sigmoid", "softmax", "tanh"]
Precision = Literal["tf32", "float32", "bfloat16", "float16", "int8"]
Padding = Literal["zeros", "reflect", "symmetric", "edge"]


class Section(BaseModel):
    """The base of all config sections: immutable, and strict about unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean for a key that is not one. pydantic would take `true` for 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        is_switch = kind is bool or StrictBool in get_args(kind)
        if not is_switch and any(isinstance(item, bool) for item in as_list(value)):
            raise ValueError("is not a switch, so it can't be true or false; give it a value")
        return value

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        """Return its keys, with those that the rows of a table add."""
        return cls.model_fields

    def changed_keys(self) -> list[str]:
        """Return the keys whose values are not their defaults."""
        return [
            n for n, field in type(self).model_fields.items() if getattr(self, n) != field.default
        ]


class TaskSection(Section):
    """The section that asks for a task. It says what the job's other sections may hold."""

    def uses_gpu(self, workers: Any) -> bool:
        """Whether the job takes the GPUs of its `workers`."""
        return True

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        """Raise `ValueError` for entries or keys of `input` that the task does not take."""

    def check_outputs(self, outputs: Sequence[Any]) -> None:
        """The same for `output`."""
