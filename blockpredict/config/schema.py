"""The config's schema, as pydantic models. It opens no files; `loading` reads one."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    create_model,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import PydanticKnownError

from blockpredict import tables
from blockpredict.config.fields import (
    PER_AXIS,
    Activation,
    Arguments,
    AxisOrder,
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
    TaskSection,
    Times,
    Vectors,
    Workdir,
    as_letters,
    as_list,
    as_mapping,
    empty_if_none,
    one_of,
    without_list_of_one,
    without_scheme,
)
from blockpredict.config.quantities import parse_duration
from blockpredict.config.segment_section import SegmentConfig
from blockpredict.storage.locations import is_url

# As in typeshed: code that only runs for a job with a model need not prove that there is one.
if TYPE_CHECKING:
    MaybeNone = Any
else:
    MaybeNone = None


class ModelConfig(TaskSection):
    """The `model` section: how to load the model, and how to run it."""

    factory: Factory | None = None
    args: Arguments = Field(default={})
    workdir: Workdir = None
    weights: Annotated[tuple[Location, ...], BeforeValidator(as_list)] = ()
    file: Location | None = None
    trust_pickle: bool = False
    folds: Annotated[tuple[NonNegativeInt | Literal["all"], ...], BeforeValidator(as_list)] = ()
    trainer: Line | None = None
    diameter: float | None = None
    axes: AxisOrder = ()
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
    statistics: Literal["tile", "fixed"] = "tile"
    compile: bool = False
    sweep: bool = True

    @field_validator("diameter")
    @classmethod
    def _positive_diameter(cls, given: float | None) -> float | None:
        if given is not None and given <= 0:
            raise ValueError(
                f"is {given:g}, but no diameter is estimated here; give a usual cell's in the "
                "input's pixels, or leave it out for no rescaling"
            )
        return given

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
        if self.diameter and not self.file:
            raise ValueError("has `diameter`, which is for a Cellpose model as `file`")
        if self.diameter and (self.voxel_size or self.units):
            raise ValueError("has `diameter` and `voxel_size` or `units`; keep one way to resize")
        if self.axes and self.input_shape and len(self.axes) != len(self.input_shape):
            raise ValueError("has `axes` and `input_shape` of different lengths; correct one")
        if self.trust_pickle and not self.file:
            raise ValueError("has `trust_pickle`, which is for a `file`; give the module as that")
        if not self.file and not self.factory:
            raise ValueError("needs `file`, or `factory` (the class that `weights` belong to)")
        return self

    @property
    def is_calibrated(self) -> bool:
        """Whether anything is measured on the model's passes over sample tiles."""
        return self.statistics == "fixed" or self.precision.startswith("int")

    def check_outputs(self, outputs: Sequence[Any]) -> None:
        if any(output.dtype in ("uint32", "uint64") for output in outputs):
            raise ValueError("has a `dtype` that only `segment` writes; use uint16 or float32")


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

    @field_validator("path")
    @classmethod
    def _output_for_its_blocks(cls, path: Any) -> Any:
        """Take the name of an output's blocks for the output, if that is written directly."""
        for name, row in tables.FORMATS.items():
            if row.store and row.blocks_suffix and isinstance(path, str):
                output, found, level = path.partition(row.blocks_suffix)
                path = tables.blocks_path(output, name) + level if found else path
        return path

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
    def replacements(self) -> dict[int, int]:
        """The section that is read in place of each of some others."""
        return {}

    @property
    def location(self) -> str:
        """The volume's name in plans and messages."""
        return " + ".join(self.paths) or str(self.factory)


class MaskConfig(VolumeConfig):
    """The `mask`: a volume, which of its values are inside, and by how much it grows."""

    threshold: float | None = None
    margin: Annotated[tuple[NonNegativeInt, ...], PER_AXIS] | None = None  # in output voxels

    @property
    def margin_zyx(self) -> tuple[int, int, int]:
        z, y, x = (0, *(self.margin or (0, 0)))[-3:]
        return z, y, x


class MeasuredConfig(VolumeConfig):
    """An image that a key of `output` measures under the objects."""

    holds_labels: ClassVar[bool] = False

    time: Times | None = None  # type: ignore[assignment]

    def described_by(self, inputs: Iterable[VolumeConfig]) -> Self:
        """Take the keys that it lacks from an input that is the same volume."""
        keys = [
            k for k in ("axes", "gaps", "voxel_size", "offset", "units") if not getattr(self, k)
        ]
        same = next((each for each in inputs if self.paths and each.paths == self.paths), self)
        return self.model_copy(update={key: getattr(same, key) for key in keys})


class AtlasConfig(MeasuredConfig):
    """The same for a volume of labels."""

    holds_labels = True


class InputConfig(VolumeConfig):
    """One `input`: a volume, and how to normalise and pad it."""

    normalize: NormalizeConfig | Literal["zscore", "none"] | None = None
    pad: Padding = "zeros"
    resample: Literal["linear", "nearest"] = "linear"
    time: Times | None = None  # type: ignore[assignment]
    replace_sections: dict[NonNegativeInt, NonNegativeInt] | None = None

    @property
    def replacements(self) -> dict[int, int]:
        return {z: other for z, other in (self.replace_sections or {}).items() if z != other}

    @property
    def is_measured(self) -> bool:
        """Whether `normalize` needs statistics of the whole volume."""
        return self.normalize == "zscore" or bool(getattr(self.normalize, "percentiles", None))


@functools.cache
def _extra_keys(*rows: tuple[str, str]) -> type[Section]:
    """Return a section with the keys of these rows of `tables.EXTRA_STAGES`."""
    fields: dict[str, Any] = {key: (tables.load(row).Setting, None) for key, row in rows}
    return create_model("ExtraKeys", __base__=Section, **fields)


def _with_table_alone(output: dict[str, Any]) -> dict[str, Any]:
    """Give an output that is a table alone both `path` and `table`, where it names only one."""
    table = as_mapping(output.get("table") or {})
    if not isinstance(table, dict) or not (path := output.get("path") or table.get("path")):
        return output
    if tables.output_format(str(path)) != "table":
        return output
    return output | {
        "path": path,
        "table": {"path": path, **table} if table.keys() - {"path"} else table.get("path", path),
    }


class OutputConfig(Section):
    """One `output`: which of the task's results to store, where, and in what form."""

    model_config = ConfigDict(extra="allow")  # the keys of `tables.EXTRA_STAGES`, and no others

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

    _format: str = PrivateAttr("zarr")  # `path` loses the scheme that may have named it
    _blocks_suffix: str = PrivateAttr("")

    @property
    def format(self) -> str:
        """Its row of `tables.FORMATS`."""
        return self._format

    @property
    def blocks_path(self) -> str:
        """What workers write: the output itself, or the zarr that it is exported from."""
        return self.path + self._blocks_suffix

    @property
    def is_exported(self) -> bool:
        """Whether it is made from blocks in zarr, and not written directly."""
        return self.blocks_path != self.path

    @property
    def extras(self) -> dict[str, Any]:
        """The settings of the rows of `tables.EXTRA_STAGES` that it asks for."""
        return {key: value for key, value in (self.model_extra or {}).items() if value}

    @property
    def extra_paths(self) -> dict[str, str]:
        """The places that those write, by their keys."""
        settings = ((key, as_mapping(value)) for key, value in self.extras.items())
        return {key: s["path"] for key, s in settings if isinstance(s, dict) and s.get("path")}

    @property
    def table(self) -> str | None:
        return self.extra_paths.get("table")

    @property
    def measured(self) -> dict[str, MeasuredConfig]:
        """The volumes that those read, by their keys."""
        return {
            f"output.{key}.{group}.{name}": kind.model_validate(volume)
            for key, group, kind in self._groups_of_volumes()
            for name, volume in self.extras[key][group].items()
        }

    def with_measured(self, changed: Callable[[MeasuredConfig], MeasuredConfig]) -> Self:
        extras = copy.deepcopy(self.extras)
        for key, group, kind in self._groups_of_volumes():
            for name, volume in extras[key][group].items():
                own = changed(kind.model_validate(volume))
                extras[key][group][name] = own.model_dump(exclude_defaults=True)
        return self.model_copy(update=extras)

    def _groups_of_volumes(self) -> list[tuple[str, str, type[MeasuredConfig]]]:
        return [
            (key, group, kind)
            for key, setting in self.extras.items()
            if isinstance(setting, dict)
            for group, kind in tables.load(tables.EXTRA_STAGES[key]).volume_keys.items()
            if setting.get(group)
        ]

    def placed_as(self, other: Self) -> Self:
        """Return these settings with the path and the extras of `other`."""
        placed = self.model_copy(update={"path": other.path})
        placed.__pydantic_extra__ = other.extras
        placed._format, placed._blocks_suffix = other.format, other._blocks_suffix
        return placed

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        return cls.model_fields | _extra_keys(*tables.EXTRA_STAGES.items()).model_fields

    @model_validator(mode="before")
    @classmethod
    def _checked_extras(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        rows = tables.EXTRA_STAGES
        own = {key: value for key, value in data.items() if key in cls.model_fields}
        unset = {key for key in rows if data.get(key) is None}
        others = {key: value for key, value in data.items() if key not in {*own, *unset}}
        section = _extra_keys(*(row for row in rows.items() if row[0] in others))
        return own | section.model_validate(others, context=info.context).model_dump()

    @model_validator(mode="wrap")
    @classmethod
    def _with_format(cls, data: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if not isinstance(data, dict):
            return validate(data)
        data = _with_table_alone(data)
        name = tables.output_format(str(data.get("path")))
        scheme, exporter = tables.FORMATS[name].scheme, tables.FORMATS[name].exporter
        # Only zarr has a choice of layouts.
        has_levels = scheme or (exporter and str(data.get("levels", 1)) != "1")
        output = validate({"layout": "ome", **data} if has_levels else data)
        # Under a file's name, a folder can only be zarr. Planning refuses a new one, and a URL.
        if scheme or not (is_url(output.path) or os.path.isdir(output.path)):  # noqa: PTH112 (Path's raises without access)
            output._format = name
            output._blocks_suffix = tables.blocks_path(output.path, name).removeprefix(output.path)
        return output

    @field_validator("path")
    @classmethod
    def _without_scheme(cls, path: str) -> str:
        return without_scheme(path)  # only a URL has kept it

    @field_serializer("path")
    def _with_scheme(self, path: str) -> str:
        return (tables.FORMATS[self.format].scheme or "") + path

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if tables.output_format(self.path) == "table":
            if self.table != self.path:
                raise ValueError("has one table as its `path`, and another as `table`; keep one")
            if self.levels > 1 or self.layout != "array":
                raise ValueError("is a table alone, which has no `levels` or `layout`; remove them")
        if self.levels > 1 and self.layout != "ome":
            raise ValueError(f"has `levels: {self.levels}`, which needs `layout: ome`")
        if self.channel_names and self.argmax:
            raise ValueError("has `channel_names`, but with `argmax` it has no channels; keep one")
        if self.denormalize and self.argmax:
            raise ValueError("has `denormalize`, but `argmax` stores classes; keep one")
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
        return one_of(name, [*tables.LAUNCHERS, "none"])

    @property
    def on_cluster(self) -> bool:
        """Whether a launcher starts the workers on other hosts."""
        return self.launcher != "none" and tables.load(tables.LAUNCHERS[self.launcher]).is_remote

    @property
    def on_this_host(self) -> bool:
        """Whether a launcher starts the workers beside the scheduler."""
        return self.launcher != "none" and not self.on_cluster


class Config(Section):
    """A whole job. Relative paths start at the config file's folder, else the current one."""

    segment: Annotated[
        SerializeAsAny[SegmentConfig] | None, BeforeValidator(SegmentConfig.of_its_method)
    ] = None
    model: ModelConfig | MaybeNone = Field(None, validate_default=True)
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
        if segments and given is not None:
            raise ValueError("can't be in one job with `segment`; make them two `steps`")
        if not segments and given is None:
            raise PydanticKnownError("missing")
        return validate(given)

    @field_validator("input")
    @classmethod
    def _inputs_fit_the_task(cls, inputs: tuple[InputConfig, ...], info: ValidationInfo) -> Any:
        for section in _task_sections(info.data).values():
            section.check_inputs(inputs)
        return inputs

    @field_validator("output")
    @classmethod
    def _outputs_fit_the_task(cls, outputs: tuple[OutputConfig, ...], info: ValidationInfo) -> Any:
        for task, section in _task_sections(info.data).items():
            for key in (key for output in outputs for key in output.extras):
                if (extra := tables.load(tables.EXTRA_STAGES[key])).task != task:
                    raise ValueError(
                        f"has `{key}`, which {extra.purpose}; move it to a `{extra.task}` step"
                    )
            section.check_outputs(outputs)
        return outputs

    @field_validator("workers")
    @classmethod
    def _no_idle_gpus(cls, workers: WorkersConfig, info: ValidationInfo) -> WorkersConfig:
        """Drop the GPUs that a step with no use for them inherits from the top of its config."""
        if all(section.uses_gpu(workers) for section in _task_sections(info.data).values()):
            return workers
        return workers.model_copy(update={"device": "cpu", "gpus": 0})

    @model_serializer(mode="wrap")
    def _without_unused_sections(self, dump: SerializerFunctionWrapHandler) -> Any:
        unused = tables.TASKS.keys() - {self.task}
        return {key: value for key, value in dump(self).items() if key not in unused}

    @model_validator(mode="after")
    def _local_run_folder(self) -> Self:
        if is_url(self.run_dir or self.output[0].path):
            raise ValueError("needs `run_dir` to be a local folder that the workers can see")
        return self

    @property
    def task(self) -> str:
        """Its row of `tables.TASKS`."""
        return next(iter(_task_sections(vars(self))))

    @property
    def measured(self) -> dict[str, MeasuredConfig]:
        """The volumes that the keys of its outputs read, by their keys."""
        return {k: v.described_by(self.input) for o in self.output for k, v in o.measured.items()}

    @property
    def volumes(self) -> list[VolumeConfig]:
        """All that it reads: the inputs, any mask, and then the measured ones."""
        return [*self.input, *filter(None, [self.mask]), *self.measured.values()]

    @property
    def run_folder(self) -> Path:
        return Path(self.run_dir or f"{self.output[0].blocks_path}/.blockpredict")


def _task_sections(sections: dict[str, Any]) -> dict[str, TaskSection]:
    """Return the section of the job's task, or nothing if that has an error of its own."""
    return {key: sections[key] for key in tables.TASKS if sections.get(key)}


def key_of(section: str, index: int, count: int) -> str:
    """Return the name of an input or output in messages and `--set`, such as `output.1`."""
    return section if count == 1 else f"{section}.{index}"
