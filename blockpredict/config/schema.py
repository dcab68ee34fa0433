"""The config's schema, as pydantic models. It opens no files; `loading` reads one."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticKnownError

from blockpredict import tables
from blockpredict.config.fields import (
    PER_AXIS,
    Activation,
    Arguments,
    Channels,
    Duration,
    Factory,
    Flips,
    Line,
    Location,
    Memory,
    Neighbor,
    OneOrList,
    Padding,
    Planes,
    Precision,
    Range,
    Section,
    Shape,
    Times,
    Vectors,
    as_letters,
    as_list,
    as_mapping,
    empty_if_none,
    without_list_of_one,
)
from blockpredict.config.quantities import parse_duration
from blockpredict.config.segment_section import SegmentConfig
from blockpredict.storage.locations import is_url


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _existing(paths: list[str], folder: Path) -> dict[str, Path]:
    return {path: (folder / path).resolve() for path in paths if os.path.exists(folder / path)}  # noqa: PTH110 (Path's raises on long text)


class ModelConfig(Section):
    """The `model` section: how to load the model, and how to run it."""

    factory: Factory | None = None
    args: Arguments = Field(default={})
    workdir: Location | None = Field(default=None, validate_default=True)
    weights: Annotated[tuple[Location, ...], BeforeValidator(as_list)] = ()
    file: Location | None = None
    trust_pickle: bool = False
    folds: Annotated[tuple[NonNegativeInt | Literal["all"], ...], BeforeValidator(as_list)] = ()
    trainer: Line | None = None
    input_shape: Shape | None = None
    context: Annotated[tuple[NonNegativeInt, ...], PER_AXIS] | None = None
    step: Shape | None = None
    overlap: Annotated[float, Field(ge=0, lt=1)] | None = None
    voxel_size: Annotated[tuple[PositiveFloat, ...], PER_AXIS] | None = None
    units: Line | None = None
    flips: Flips = ()
    planes: Planes = ()
    vectors: Vectors | None = None
    neighborhood: tuple[Neighbor, ...] = ()
    activation: Activation = "none"
    precision: Precision = "tf32"
    compile: bool = False
    sweep: bool = True

    @field_validator("workdir")
    @classmethod
    def _default_workdir(cls, given: str | None, info: ValidationInfo) -> str | None:
        """Choose the default `workdir`.

        It is the config's folder, if `args` name files there and no others in the current folder.
        """
        folder = (info.context or {}).get("folder")
        if given or not folder:
            return given
        paths = [text for text in _texts(info.data.get("args")) if text and text[0] != "/"]
        here, there = _existing(paths, Path.cwd()), _existing(paths, folder)
        return str(folder) if there and here.items() <= there.items() else None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.file and (self.factory or self.args or self.weights):
            raise ValueError("has `file` and also `factory`, `args` or `weights`; keep one kind")
        if self.file and self.workdir:
            raise ValueError("has `workdir`, which only a `factory` uses; remove it")
        if self.units and not (self.voxel_size or self.file):
            raise ValueError("has `units`, which are those of `voxel_size`; add that, or remove it")
        if (self.folds or self.trainer) and not self.file:
            raise ValueError("has `folds` or `trainer`, which are for an nnU-Net folder as `file`")
        if self.trust_pickle and not self.file:
            raise ValueError("has `trust_pickle`, which is for a `file`; give the module as that")
        if not self.file and not self.factory:
            raise ValueError("needs `file`, or `factory` (the class that `weights` belong to)")
        return self


class NormalizeConfig(Section):
    """An input's `normalize` mapping: `from` and `to`, `mean` and `std`, or `percentiles`.

    `clip` goes with any of them, or alone.
    """

    from_: Range | None = Field(None, alias="from")
    to: Range | None = None
    mean: OneOrList[float] | None = None
    std: OneOrList[PositiveFloat] | None = None
    percentiles: tuple[float, float] | None = None
    clip: tuple[float, float] | None = None

    @property
    def only_clips(self) -> bool:
        return set(self.model_dump(exclude_none=True)) == {"clip"}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = set(self.model_dump(exclude_none=True)) - {"clip"}
        if self.clip and self.clip[0] >= self.clip[1]:
            raise ValueError("needs `clip` to be two rising raw values, such as [0, 4000]")
        if given not in ({"from", "to"}, {"mean", "std"}, {"percentiles"}) and not self.only_clips:
            raise ValueError("takes `from` with `to`, `mean` with `std`, or `percentiles`")
        if self.percentiles and not 0 <= self.percentiles[0] < self.percentiles[1] <= 100:
            raise ValueError("needs rising percentiles from 0 to 100, such as [1, 99.8]")
        return self


class VolumeConfig(Section):
    """A volume's location, and the keys that override its metadata."""

    path: Annotated[OneOrList[Location] | None, BeforeValidator(without_list_of_one)] = None
    factory: Factory | None = None
    args: Arguments = Field(default={})
    channels: Channels | None = None
    time: NonNegativeInt | None = None
    gaps: Literal["zeros", "repeat", "ignore"] | None = None
    axes: Annotated[tuple[str, ...], BeforeValidator(as_letters), Field(min_length=2)] | None = None
    voxel_size: Annotated[tuple[PositiveFloat, ...], PER_AXIS] | None = None
    offset: Annotated[tuple[float, ...], PER_AXIS] | None = None
    units: Line | None = None
    assume_unchanged: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.factory is None):
            raise ValueError("needs either `path` or `factory`")
        if self.args and not self.factory:
            raise ValueError("has `args`, which only a `factory` takes; remove it")
        return self

    @property
    def paths(self) -> tuple[str, ...]:
        """Every path that is read. A factory has none."""
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    @property
    def location(self) -> str:
        """The volume's name in plans and messages."""
        return " + ".join(self.paths) or str(self.factory)


class MaskConfig(VolumeConfig):
    """The `mask`: a volume, and which of its values are inside."""

    threshold: float | None = None


class InputConfig(VolumeConfig):
    """One `input`: a volume, and how to normalise and pad it."""

    normalize: NormalizeConfig | Literal["zscore", "none"] | None = None
    pad: Padding = "zeros"
    resample: Literal["linear", "nearest"] = "linear"
    time: Times | None = None  # type: ignore[assignment]

    @property
    def is_measured(self) -> bool:
        """Whether `normalize` needs statistics of the whole volume."""
        return self.normalize == "zscore" or bool(getattr(self.normalize, "percentiles", None))


class OutputConfig(Section):
    """One `output`: which of the model's results to store, where, and in what form."""

    path: Location
    select: int | str | None = None
    activation: Activation | None = None
    channels: Channels | None = None
    channel_names: Annotated[tuple[Line, ...], BeforeValidator(as_list)] = ()
    neighborhood: tuple[Neighbor, ...] | None = None
    grid: Literal["model", "input"] = "model"
    argmax: bool = False
    denormalize: bool = False
    dtype: Literal["float32", "float16", "uint8", "uint16", "uint32", "uint64"] | None = None
    range: Range | None = None
    chunks: Shape | None = None
    compression: Literal["zstd", "blosc", "gzip", "none"] = "zstd"
    zarr_format: Annotated[int, Field(ge=2, le=3)] | None = None
    shard: bool = False
    layout: Literal["array", "ome"] = "array"
    levels: Annotated[int, Field(ge=1, le=24)] = 1
    table: Location | None = None

    _format: str = PrivateAttr("zarr")  # `path` loses the scheme that may have named it

    @property
    def format(self) -> str:
        """Its row of `tables.FORMATS`."""
        return self._format

    @property
    def blocks_path(self) -> str:
        """The zarr array or image that workers write. Other formats are exported from it."""
        return self.path + tables.FORMATS[self.format].blocks_suffix

    def placed_as(self, other: Self) -> Self:
        """Return these settings with the files that `other` names."""
        placed = self.model_copy(update={"path": other.path, "table": other.table})
        placed._format = other.format
        return placed

    @model_validator(mode="wrap")
    @classmethod
    def _with_format(cls, data: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if not isinstance(data, dict):
            return validate(data)
        name = tables.output_format(str(data.get("path")))
        # A format with a scheme is a folder of scales, so its blocks may have levels too.
        scheme = tables.FORMATS[name].scheme
        output = validate({"layout": "ome", **data} if scheme else data)
        # Under a file's name, a folder can only be zarr. Planning refuses a new one, and a URL.
        if scheme or not (is_url(output.path) or os.path.isdir(output.path)):  # noqa: PTH112 (Path's raises without access)
            output._format = name
        return output

    @field_validator("path")
    @classmethod
    def _local_export(cls, path: str) -> str:
        row = tables.FORMATS[tables.output_format(path)]
        if row.scheme and path.startswith(row.scheme):  # only a URL keeps it
            raise ValueError(f"is {row.title}, which can be written only to a local folder")
        return path

    @field_serializer("path")
    def _with_scheme(self, path: str) -> str:
        return (tables.FORMATS[self.format].scheme or "") + path

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.levels > 1 and self.layout != "ome":
            raise ValueError(f"has `levels: {self.levels}`, which needs `layout: ome`")
        if self.channel_names and self.argmax:
            raise ValueError("has `channel_names`, but with `argmax` it has no channels; keep one")
        if self.denormalize and self.argmax:
            raise ValueError("has `denormalize`, but `argmax` stores classes; keep one")
        if self.table and (is_url(self.table) or not self.table.lower().endswith(".csv")):
            raise ValueError("needs `table` to be a local file whose name ends in .csv")
        if self.shard and self.zarr_format == 2:
            raise ValueError("has `shard: true`, which needs `zarr_format: 3`")
        if is_url(self.path) and not self.path.startswith(("s3://", "gs://")):
            raise ValueError("can be written only to a folder, s3:// or gs://; change `path`")
        if "//" in self.path.partition("://")[2]:  # some stores read it as one slash, some don't
            raise ValueError("has a doubled slash in `path`; remove one")
        return self


class RoiConfig(Section):
    """The `roi` section: the region of the first input to predict."""

    offset: Annotated[tuple[float, ...], PER_AXIS]
    shape: Annotated[tuple[PositiveFloat, ...], PER_AXIS]
    units: Literal["voxels", "world"]


DEFAULT_TIMEOUT_SECONDS = 30 * 60


class BlocksConfig(Section):
    """The `blocks` section: the shape of a block, and its retries and timeout."""

    shape: Shape | None = None
    retries: NonNegativeInt = 2
    timeout: Duration | None = None

    @property
    def timeout_seconds(self) -> float:
        """The timeout as given, else the default. Planning extends that for costly blocks."""
        return parse_duration(self.timeout) if self.timeout else DEFAULT_TIMEOUT_SECONDS


class WorkersConfig(Section):
    """The `workers` section: how workers are started, and with what resources."""

    launcher: str = "local"  # a row of `tables.LAUNCHERS`, or "none" for workers started by hand
    count: Annotated[int, Field(ge=1, le=10_000)] | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    cpus: PositiveInt = 4
    gpus: NonNegativeInt = 1
    memory: Memory | None = None
    time: Duration | None = None
    queue: Line | None = None
    account: Line | None = None
    setup: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    prefix: tuple[Line, ...] = ()
    extra_args: tuple[Line, ...] = ()
    host: Line | None = None

    @field_validator("launcher", mode="before")
    @classmethod
    def _known_launcher(cls, name: Any) -> Any:
        if name not in (*tables.LAUNCHERS, "none"):
            expected = f"{', '.join(map(repr, tables.LAUNCHERS))} or 'none'"
            raise PydanticKnownError("literal_error", {"expected": expected})
        return name

    @property
    def on_cluster(self) -> bool:
        """Whether a launcher starts the workers on other hosts."""
        return self.launcher != "none" and tables.load(tables.LAUNCHERS[self.launcher]).is_remote

    @property
    def on_this_host(self) -> bool:
        """Whether a launcher starts the workers beside the scheduler."""
        return self.launcher != "none" and not self.on_cluster


_NO_MODEL = ModelConfig.model_construct()
_SEGMENT_KEYS = {
    "input": {*VolumeConfig.model_fields, "normalize"},
    "output": {
        "path",
        "dtype",
        "table",
        "chunks",
        "compression",
        "zarr_format",
        "shard",
        "layout",
        "levels",
    },
}


class Config(Section):
    """A whole job. Relative paths start at the config file's folder, else the current one."""

    segment: SegmentConfig | None = None
    model: ModelConfig = Field(_NO_MODEL, validate_default=True)  # all defaults, with `segment`
    input: Annotated[
        tuple[Annotated[InputConfig, BeforeValidator(as_mapping)], ...],
        BeforeValidator(as_list),
        Field(min_length=1),
    ]
    output: Annotated[
        tuple[Annotated[OutputConfig, BeforeValidator(as_mapping)], ...],
        BeforeValidator(as_list),
        Field(min_length=1),
    ]
    roi: RoiConfig | None = None
    mask: Annotated[MaskConfig | None, BeforeValidator(as_mapping)] = None
    blocks: Annotated[BlocksConfig, BeforeValidator(empty_if_none)] = BlocksConfig()
    workers: Annotated[WorkersConfig, BeforeValidator(empty_if_none)] = Field(
        WorkersConfig(), validate_default=True
    )
    run_dir: Location | None = None

    @field_validator("model", mode="wrap")
    @classmethod
    def _model_or_segment(
        cls, given: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        segments = info.data.get("segment", True)  # absent if it has an error of its own
        if segments and given == _NO_MODEL:
            return given
        if segments:
            raise ValueError("can't be in one job with `segment`; make them two `steps`")
        if given == _NO_MODEL:
            raise PydanticKnownError("missing")
        return validate(given)

    @field_validator("input", "output")
    @classmethod
    def _fit_the_job(cls, items: tuple[Any, ...], info: ValidationInfo) -> Any:
        key = str(info.field_name)
        if info.data.get("segment"):
            _check_for_segment(key, items)
        elif key == "output" and "segment" in info.data:
            if any(output.table for output in items):
                raise ValueError("has `table`, which lists objects; move it to a `segment` step")
            if any(output.dtype in ("uint32", "uint64") for output in items):
                raise ValueError("has a `dtype` that only `segment` writes; use uint16 or float32")
        return items

    @field_validator("workers")
    @classmethod
    def _segment_on_cpus(cls, workers: WorkersConfig, info: ValidationInfo) -> WorkersConfig:
        """Drop the GPUs that a `segment` step inherits from the top of its config."""
        on_cpu = {"device": "cpu", "gpus": 0}
        return workers.model_copy(update=on_cpu) if info.data.get("segment") else workers

    @model_serializer(mode="wrap")
    def _without_unused_section(self, dump: SerializerFunctionWrapHandler) -> Any:
        unused = "model" if self.segment else "segment"
        return {key: value for key, value in dump(self).items() if key != unused}

    @model_validator(mode="after")
    def _local_run_folder(self) -> Self:
        if is_url(self.run_dir or self.output[0].path):
            raise ValueError("needs `run_dir` to be a local folder that the workers can see")
        return self

    @property
    def task(self) -> str:
        """Its row of `tables.TASKS`."""
        return "segment" if self.segment else "model"

    @property
    def run_folder(self) -> Path:
        return Path(self.run_dir or f"{self.output[0].blocks_path}/.blockpredict")


def _check_for_segment(key: str, items: tuple[Any, ...]) -> None:
    if len(items) > 1:
        listed = "; give several channels as a list in `path`" * (key == "input")
        raise ValueError(f"has {len(items)} entries, but `segment` takes one{listed}")
    given = [n for n in items[0].changed_keys() if (n, getattr(items[0], n)) != ("range", (0, 1))]
    if stray := [name for name in given if name not in _SEGMENT_KEYS[key]]:
        raise ValueError(f"has `{stray[0]}`, which `segment` does not use; remove it")
    if key == "output" and items[0].dtype not in (None, "uint16", "uint32", "uint64"):
        raise ValueError(f"has `dtype: {items[0].dtype}`; labels take uint64, uint32 or uint16")
    if key == "input" and not isinstance(items[0].time, int | None):
        raise ValueError(
            "has several time points, but `segment` takes one; use for_each over `time`"
        )
    if key == "input" and getattr(items[0].normalize, "clip", None):
        raise ValueError("has `normalize.clip`, which `segment` does not use; remove it")


def key_of(section: str, index: int, count: int) -> str:
    """Return the name of an input or output in messages and `--set`, such as `output.1`."""
    return section if count == 1 else f"{section}.{index}"
