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
    """How to load the model, and how to run it. Give `file`, or `factory` with its `weights`."""

    factory: Factory | None = None
    """`file.py:name` or `package.module:name`: a class or function that returns a torch module.
    Without `weights`, it must give the same parameters on every call. The modules beside its file
    are its own: in `forward`, `import` finds them, and `importlib` does not."""
    args: Arguments = Field(default={})
    """The factory's keyword arguments: numbers, text, lists and mappings. A file that they name is
    part of the model if the factory reads it, or if it has a suffix such as `.json` or `.npy` and
    no `log` in its name or key. Its first 64 MiB are compared on a resume."""
    workdir: Workdir = None
    """The folder in which the factory is called. Left out, it is the current folder, or the
    config's if `args` name files there and no others in the current one."""
    weights: Annotated[tuple[Location, ...], BeforeValidator(as_list)] = ()
    """The factory's checkpoint. A list is an ensemble, whose results are averaged. The state dict
    may lie under `model_state_dict`, `model` or `state_dict`, and its keys may start with
    `module.`, `model.` or `_orig_mod.`."""
    file: Location | None = None
    """A `.pt2`, TorchScript, ONNX or bioimage.io model, an nnU-Net folder or a Cellpose file. The
    last two change some defaults."""
    trust_pickle: bool = False
    """Let `file` be a whole module from `torch.save(model, path)`. Loading it runs code."""
    folds: Annotated[tuple[NonNegativeInt | Literal["all"], ...], BeforeValidator(as_list)] = ()
    """Those of an nnU-Net folder to average, by number; else every one. `all` is `fold_all`."""
    trainer: Line | None = None
    """The trainer of nnunetv2 that builds the same net as your own does."""
    diameter: float | None = None
    """For a Cellpose file: a usual cell's, in the input's pixels. Left out, nothing is resized."""
    axes: AxisOrder = ()
    """The order in which the net takes its axes, such as `[x, y, z]`. Outputs and all other keys
    keep z, y, x."""
    input_shape: Shape | None = None
    """A shape that the model accepts; two numbers mean a 2D model. A model that is not local needs
    it, and runs on tiles of this shape."""
    context: Annotated[tuple[NonNegativeInt, ...], PER_AXIS] | None = None
    """Input voxels needed on each side, instead of the number found. Below the receptive field it
    saves work, and the result is not exact. For a model that is not local, it is the border that
    each tile discards."""
    step: Shape | None = None
    """The model's total downsampling, instead of the number found. Unless it is a multiple of that,
    the result is not exact."""
    overlap: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Blend tiles that overlap by this fraction (0 to below 1), with Gaussian weights."""
    voxel_size: Annotated[tuple[PositiveFloat, ...], PER_AXIS] | None = None
    """The voxel size that the model was trained on. Each input is resampled to it. Two numbers are
    y and x, and leave z as it is. The largest factor is 64. `roi`, `--redo` and `preview --at`
    still count the input's own voxels."""
    units: Line | None = None
    """Those of `voxel_size` or of an nnU-Net's spacing, such as `nm`; else the first input's."""
    flips: Flips = ()
    """Axes to mirror, of `z`, `y` and `x`. The results are averaged."""
    planes: Planes = ()
    """The planes on which a 2D model runs, of `yx`, `zx` and `zy`. The results are averaged. The
    first letter is the model's y, and the second its x."""
    vectors: Vectors | None = None
    """With `flips` or `planes`: the channels that point along each axis, of `z`, `y` and `x`, as in
    `{y: [0], x: [1]}`. `{}` says that none does. A mirrored pass has them negated; after a sigmoid,
    v becomes 1 - v. With `planes`, those of y and x hold the components along the volume's y and x.
    That along z replaces the channels that `z` names, if any."""
    neighborhood: tuple[Neighbor, ...] = ()
    """Says that the first channels are affinities: channel c at voxel v joins v and v + offset c,
    as in `[[-1, 0, 0], [0, -1, 0], [0, 0, -1]]`. An output stores the offsets of its own first
    channels in its attribute `neighborhood`. With `select`, it goes to the one result that has a
    channel for each offset; otherwise use `output.neighborhood`."""
    activation: Activation = "none"
    """Applied to what the model returns: `none`, `sigmoid`, `softmax` or `tanh`."""
    precision: Precision = "tf32"
    """`tf32` is float32, with TF32 convolutions on GPUs that have them. Or strict `float32`,
    `bfloat16`, `float16`, or on a CPU `int8`. `int8` leaves convolutions with groups or with fewer
    than 8 input channels in float32, so raw data is not rounded."""
    statistics: Literal["tile", "fixed"] = "tile"
    """With `tile`, each InstanceNorm and GroupNorm measures the tile that it is given. `fixed`
    gives each one mean and variance, from sample tiles. The net is then local, but its result
    changes. Each time point, job and member of an ensemble has its own."""
    compile: bool = False
    """Use `torch.compile`, on tiles. Compiling counts against `blocks.timeout`. Not for ONNX
    files."""
    sweep: bool = True
    """Sweep through each block if the model allows it. With `false` it runs on tiles."""

    @field_validator("diameter")
    @classmethod
    def _positive_diameter(cls, given: float | None) -> float | None:
        if given is not None and given <= 0:
            raise ValueError(
                "must be above 0, as none is estimated here; give a usual cell's in the "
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
    """Give `from` and `to`, `mean` and `std`, or `percentiles`. `clip` goes with any, or alone."""

    from_: Range | None = Field(None, alias="from")
    """Two raw values, such as `[0, 255]`."""
    to: Range | None = None
    """What those two become, such as `[-1, 1]`."""
    mean: OneOrList[float] | None = None
    """Subtracted from raw values: one number, or one for each channel that is fed."""
    std: OneOrList[PositiveFloat] | None = None
    """Divides them after that; also one number or a list."""
    percentiles: tuple[float, float] | None = None
    """Two percentiles of the whole volume, which become 0 and 1. Over every voxel, 16-bit integers
    are counted exactly, and others are right to 0.05% of their distance from the median."""
    clip: tuple[float, float] | None = None
    """The lowest and highest raw value, applied first. Alone, it keeps the default map."""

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
    """An array, image, file, folder of sections or URL. A list is the channels of one volume."""
    factory: Factory | None = None
    """In place of `path`. `file.py:name`: a function that returns an object with `shape`, `dtype`
    and slicing."""
    args: Arguments = Field(default={})
    """The factory's keyword arguments. A relative path in them starts at the current folder."""
    channels: Channels | None = None
    """Which to read, counted from 0; else all."""
    time: NonNegativeInt | None = None
    """Which time point to read, counted from 0."""
    gaps: Literal["zeros", "repeat", "ignore"] | None = None
    """What stands for a section or time point that a folder lacks: `zeros`, or `repeat` for the one
    before. `ignore` closes the gap, and also stacks files whose numbers repeat or go in uneven
    steps."""
    axes: Annotated[tuple[str, ...], BeforeValidator(as_letters), Field(min_length=2)] | None = None
    """Names in the order of the stored shape, such as `[z, y, x, c]`, instead of the metadata's.
    For N5 that is the reverse of `dimensions`. Unnamed axes are y, x or z, y, x, and a fourth is
    leading channels if the voxel size has three numbers."""
    voxel_size: Annotated[tuple[PositiveFloat, ...], PER_AXIS] | None = None
    """The size of a voxel in `units`, instead of the metadata's."""
    offset: Annotated[tuple[float, ...], PER_AXIS] | None = None
    """The corner of the first voxel in `units`, instead of the metadata's."""
    units: Line | None = None
    """Such as `nm` or `um`, instead of the metadata's. Alone, it relabels the file's numbers. With
    `voxel_size` or `offset` it is their unit, and the file's other numbers are converted. A mask
    with no unit takes the input's, if their sizes then fit."""
    assume_unchanged: bool = False
    """Skip the search for edits on a resume."""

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
    """A volume of any resolution and offset. `channels` and `time` say which one is the mask."""

    threshold: float | None = None
    """Inside is above it. Left out, inside is nonzero, and a mask of probabilities or with no 0 is
    refused. For an output with a `range`, it is in that range."""
    margin: Annotated[tuple[NonNegativeInt, ...], PER_AXIS] | None = None
    """Output voxels by which the mask grows on both sides, for each axis. A chain sets it for its
    earlier steps."""

    @property
    def margin_zyx(self) -> tuple[int, int, int]:
        z, y, x = (0, *(self.margin or (0, 0)))[-3:]
        return z, y, x


class MeasuredConfig(VolumeConfig):
    """An image that a key of `output` measures under the objects."""

    holds_labels: ClassVar[bool] = False

    time: Times | None = None  # type: ignore[assignment]
    """Which time point to read, a list of them, or `all`."""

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
    """A volume, and how to normalise and pad it.

    Several inputs are aligned in world space, with their units converted. They must have one voxel
    size, unless `model.voxel_size` resamples them, and offsets that are whole voxels apart. Each
    must cover the ROI, and is padded beyond its own faces.
    """

    normalize: NormalizeConfig | Literal["zscore", "none"] | None = None
    """How raw values become the model's: `zscore`, `none`, or a mapping. Left out, an unsigned
    integer type's range is mapped to [0, 1], floats are unchanged, and signed integers are
    refused."""
    pad: Padding = "zeros"
    """The raw values beyond the volume's faces: `zeros`, or `reflect`, `symmetric` or `edge` as in
    `numpy.pad`. Left out, a bioimage.io package's own `pad` applies."""
    resample: Literal["linear", "nearest"] = "linear"
    """How it is brought to `model.voxel_size`: `linear`, or `nearest` for labels."""
    time: Times | None = None  # type: ignore[assignment]
    """Which time point; needed if there are several. `all`, or a list, gives an output with a time
    axis. Uneven times go into its attribute `times`, or an OME-TIFF's `DeltaT`."""
    replace_sections: dict[NonNegativeInt, NonNegativeInt] | None = None
    """`{24: 23}` reads section 23 in place of a ruined section 24. Sections count from 0, whatever
    the ROI and the files' names. A mask is not changed. After a change, `--redo changed` does only
    the blocks that see them."""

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
    extras = {key: tables.load(row) for key, row in rows}
    fields: dict[str, Any] = {
        key: (extra.Setting, Field(None, description=extra.__doc__))
        for key, extra in extras.items()
    }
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
    """Which of the task's results to store, where, and in what form.

    A model's result goes through these steps, in order: `select`, `activation`, the average of an
    ensemble or of overlapping tiles, `channels`, `grid`, `argmax` or `denormalize`, and `dtype`.
    """

    model_config = ConfigDict(extra="allow")  # the keys of `tables.EXTRA_STAGES`, and no others

    path: Location
    """A zarr array in a folder, `s3://` or `gs://`; `precomputed://` and a folder or bucket; a
    `.tif`, `.mrc`, `.nii` or `.nii.gz` file; or, for a table alone, a `.csv` or `.parquet` file."""
    select: int | str | None = None
    """The index or key, where the model returns a tuple or a dict. A path, such as `heatmaps/0`,
    reaches into nested ones."""
    activation: Activation | None = None
    """`none`, `sigmoid`, `softmax` or `tanh`, instead of the model's."""
    channels: Channels | None = None
    """Which to keep, in this order; else all."""
    channel_names: Annotated[tuple[Line, ...], BeforeValidator(as_list)] = ()
    """A name for each stored channel. They go into the attribute `channel_names` and OME-Zarr's
    `omero`, and `view` shows them."""
    neighborhood: tuple[Neighbor, ...] | None = None
    """As `model.neighborhood`, for the result that this output selects. `[]` says that it has no
    affinities."""
    grid: Literal["model", "input"] = "model"
    """The voxels to store: those of the `model`, or resampled onto those of the first `input`. All
    outputs need the same. `input` also undoes a model's own change of scale, and `roi`,
    `blocks.shape` and `chunks` then count those voxels."""
    argmax: bool = False
    """Store the position of the largest of the channels, with no channel axis."""
    denormalize: bool = False
    """Undo the first input's normalisation, for denoisers. Channel c takes the map of the input's
    channel c. From integers to integers, the default `range` stores raw values as they are. Not for
    a model with its own preprocessing."""
    dtype: Literal["float32", "float16", "uint8", "uint16", "uint32", "uint64"] | None = None
    """`float32`, `float16`, `uint8` or `uint16`. Left out: float32, or for `argmax` the smallest
    integer type that fits. `segment` takes `uint64` (its default), `uint32` (that for TIFF and
    NIfTI) or `uint16` (that for MRC)."""
    range: Range | None = None
    """For integer types: the values stored as 0 and as the type's maximum. Others are rounded and
    clipped. Left out: `[0, 1]`, and the run stops if over 1% are clipped."""
    chunks: Shape | None = None
    """In voxels, with no channel axis; else about 5 MB. At most 2 GB."""
    compression: Literal["zstd", "blosc", "gzip", "none"] = "zstd"
    """`zstd`, `blosc`, `gzip` or `none`."""
    zarr_format: Annotated[int, Field(ge=2, le=3)] | None = None
    """2 or 3. It must be that of the container, the nearest folder named `*.zarr`, since a group
    lists only members of its own format. A new one has 2 by default."""
    shard: bool = False
    """One file for each slab of a block; readers still fetch single chunks. It implies format 3. A
    precomputed volume gets gzipped shards of up to about 64 MB of voxels; with both `chunks` and
    `blocks.shape`, make the block 2, 4 or 8 chunks long."""
    layout: Literal["array", "ome"] = "array"
    """A plain `array`, or `ome`: an OME-Zarr image with levels `s0`, `s1`, ..."""
    levels: Annotated[int, Field(ge=1, le=24)] = 1
    """How many levels of resolution an OME-Zarr image, a precomputed volume or a TIFF has. A coarse
    voxel is the mean of the finer ones, or for labels the mode. Finer axes are halved alone until
    the voxel is nearly a cube, and all levels share one corner. With a TIFF, all of the job's
    outputs halve only y and x."""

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
    """A region that lies inside the first input, and on whole voxels.

    It does not change a prediction's values: context comes from the data around it.
    """

    offset: Annotated[tuple[float, ...], PER_AXIS]
    """Its first corner."""
    shape: Annotated[tuple[PositiveFloat, ...], PER_AXIS]
    """Its size."""
    units: Literal["voxels", "world"]
    """`voxels`, counted from the first input's first voxel, or `world`, in that input's units and
    with its offset."""


DEFAULT_TIMEOUT_SECONDS = 30 * 60


class BlocksConfig(Section):
    """The shape of a block, and its retries and timeout."""

    shape: Shape | None = None
    """In output voxels. A block under 8 MB is one chunk. A larger one, or one with given `chunks`,
    is rounded up to whole chunks, and `plan` says so. A job has at most 10⁸ blocks, and at most 10⁶
    blocks or chunks of under 512 voxels."""
    retries: NonNegativeInt = 2
    """Further attempts at a block that fails."""
    timeout: Duration | None = None
    """How long a worker may hold a block: `45s`, `90m`, `1h30m`, `4:00:00` or `1-00:00:00`. Left
    out: 30 minutes, or longer for a costly block."""

    @property
    def timeout_seconds(self) -> float:
        """The timeout as given, else the default. Planning extends that for costly blocks."""
        return parse_duration(self.timeout) if self.timeout else DEFAULT_TIMEOUT_SECONDS


class WorkersConfig(Section):
    """How workers are started. The keys from `cpus` to `extra_args` apply to each cluster job."""

    launcher: str = "local"
    """`local`, `slurm`, `lsf`, or `none` for workers started by hand."""
    count: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Cluster jobs or local processes; else one, or locally one for each visible GPU. There are
    never more than blocks left."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto`, `cpu`, `cuda` or `mps`. In a cluster job with GPUs, auto means cuda, and a missing or
    unusable GPU is an error. Locally, a GPU that torch can't use means the CPU, with a note."""
    cpus: PositiveInt = 4
    """Cores."""
    gpus: NonNegativeInt = 1
    """GPUs, each with a worker of its own. With `device: cpu`, a cluster job asks for none unless
    this is given."""
    memory: Memory | None = None
    """Such as `32GB`."""
    time: Duration | None = None
    """The cluster job's time limit, written as `blocks.timeout` is, and rounded up to minutes.
    `4:00` is refused, since SLURM reads it as minutes and LSF as hours. A job is told to stop when
    a tenth is left, or five minutes if that is less."""
    queue: Line | None = None
    """LSF's queue, or SLURM's partition."""
    account: Line | None = None
    """SLURM's account, or LSF's project."""
    setup: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Run before the worker starts. Each entry is one complete bash command; one that exits
    non-zero ends the cluster job."""
    prefix: tuple[Line, ...] = ()
    """Words put before the worker's command, such as `[apptainer, exec, --nv, env.sif]`."""
    extra_args: tuple[Line, ...] = ()
    """Further arguments of `sbatch` or `bsub`. A request here replaces ours of the same kind."""
    host: Line | None = None
    """The address that workers connect to. The port is open only on loopback if this is a loopback
    address, or if it is left out and workers are local. Otherwise it is open on every interface."""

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
    """A whole job, as one YAML or JSON file describes it.

    Shapes are in z, y, x, or y, x for a 2D image. Relative paths start at the config's folder, and
    `~` is your home; shell variables are not expanded. An unknown or repeated key is refused with
    its line.

    The file is UTF-8, or UTF-16 with a byte-order mark. It may have 1 MB, 10,000 values and 32
    levels, counted with its aliases expanded.
    """

    segment: Annotated[
        SerializeAsAny[SegmentConfig] | None, BeforeValidator(SegmentConfig.of_its_method)
    ] = None
    """How to turn the input into objects. Such a job has one input and one output."""
    model: ModelConfig | MaybeNone = Field(None, validate_default=True)
    """The network. A job has this or `segment`."""
    input: Annotated[
        tuple[Annotated[InputConfig, BeforeValidator(as_mapping)], ...],
        BeforeValidator(as_list),
        Field(min_length=1),
    ]
    """What to read: a path, a mapping, or a list of either, for the model's arguments in order."""
    output: Annotated[
        tuple[Annotated[OutputConfig, BeforeValidator(as_mapping)], ...],
        BeforeValidator(as_list),
        Field(min_length=1),
    ]
    """What to write: a path, a mapping, or a list of either. All come from one pass."""
    roi: RoiConfig | None = None
    """The part to predict or segment; else the whole first input."""
    mask: Annotated[MaskConfig | None, BeforeValidator(as_mapping)] = None
    """A path or a mapping. The output is 0 outside it."""
    blocks: Annotated[BlocksConfig, BeforeValidator(empty_if_none)] = BlocksConfig()
    """The units of work."""
    workers: Annotated[WorkersConfig, BeforeValidator(empty_if_none)] = Field(
        WorkersConfig(), validate_default=True
    )
    """Where the job runs."""
    run_dir: Location | None = None
    """The folder for the plan, the done marks and logs; else `.blockpredict` inside the first
    output. One for each job, on a file system that every worker sees. Required if the first output
    is in an object store."""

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
