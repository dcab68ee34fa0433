"""The `segment` section of the config. Each method has a subclass with its own keys."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, ValidationInfo, WithJsonSchema, field_validator
from pydantic.fields import FieldInfo

from blockpredict import tables
from blockpredict.config.fields import Location, TaskSection, one_of
from blockpredict.config.quantities import SIZE_FORM, parse_bytes

_UNUSED_INPUT_KEYS = {"pad", "resample"}
_OUTPUT_KEYS = {
    "path",
    "dtype",
    "chunks",
    "compression",
    "zarr_format",
    "shard",
    "layout",
    "levels",
}


class SegmentConfig(TaskSection):
    """How the input's values become objects. Each method adds keys of its own.

    Neighbours share a face, "first" is in C order, and every comparison with a threshold is strict.
    Objects count from 1 by their first voxels, as in `scipy.ndimage.label`, and 0 is background.
    A pyramid of labels takes the mode.
    """

    # The keys that only act once the first fragments are made, besides `min_size` and `fill`.
    later_keys: ClassVar[frozenset[str]] = frozenset()
    has_threshold: ClassVar[bool] = True
    runs_code: ClassVar[bool] = False  # True: the user's code is fed the normalised input
    keeps_ids: ClassVar[bool] = False  # True: its labels are the input's stored values

    method: str
    """`components`, `agglomerate`, `seeded`, `flows`, `custom`, `peaks` or `labels`."""
    threshold: float = 0.5
    """Foreground is above it. For `agglomerate`, objects merge while their mean affinity is.
    `custom` and `labels` have none."""
    min_size: NonNegativeInt = 0
    """Objects of fewer voxels become background."""
    fill: Annotated[int, Field(ge=0, le=256)] | None = None
    """Grow the objects by so many voxels into unlabelled ones; else 8 for `agglomerate` with
    `boundaries`, and 0 for the rest."""
    reuse: Location | None = None
    """The output or run folder of another job, whose fragments are taken where they were made from
    the same voxels."""
    memory: Annotated[str, WithJsonSchema(SIZE_FORM)] | None = None
    """What the merge may hold, from `100kB` up; else half of a worker's memory. It never changes
    the labels."""

    @field_validator("memory", mode="before")
    @classmethod
    def _enough_memory(cls, size: Any) -> Any:
        if size is not None and parse_bytes(str(size)) < parse_bytes("100kB"):
            raise ValueError("must be at least 100kB")
        return size

    @field_validator("method", mode="before")
    @classmethod
    def _known_method(cls, name: Any) -> Any:
        return one_of(name, list(tables.METHODS))

    @classmethod
    def of_its_method(cls, data: Any, info: ValidationInfo) -> Any:
        """Validate a section as the `Settings` of the method that it names."""
        if not isinstance(data, dict):
            return data
        name = data.get("method")
        own = _settings_type(name) if name in list(tables.METHODS) else cls
        others = data.keys() - own.model_fields.keys()
        known = cls.all_fields() if others else {}  # that imports every method
        defaults = {key: field.default for key, field in known.items() if key in others}
        rest = {key: value for key, value in data.items() if key not in defaults}
        settings = own.model_validate(rest, context=info.context)
        if "threshold" in data and not own.has_threshold:
            defaults["threshold"] = cls.model_fields["threshold"].default
        for key, default in defaults.items():
            if data[key] and data[key] != default:  # another method's key may stay, if it is idle
                raise ValueError(f"has `{key}`, which {name} does not use; remove it")
        return settings

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        """Return the keys of all methods. One that several have is as in the first."""
        each = (_settings_type(name).model_fields for name in reversed(tables.METHODS))
        return {key: field for own in each for key, field in own.items()} | cls.model_fields

    def uses_gpu(self, workers: Any) -> bool:
        is_asked = workers.device in ("cuda", "mps") or (
            "gpus" in workers.model_fields_set and workers.gpus > 0
        )
        return self.runs_code and is_asked

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        _check_is_one(inputs, "; give several channels as a list in `path`")
        stray = [key for key in inputs[0].changed_keys() if key in _UNUSED_INPUT_KEYS]
        clips = bool(getattr(inputs[0].normalize, "clip", None))
        _refuse_unused(stray + ["normalize.clip"] * (clips and not self.runs_code))

    def check_outputs(self, outputs: Sequence[Any]) -> None:
        _check_is_one(outputs)
        (output,) = outputs
        given = (key for key in output.changed_keys() if (key, output.range) != ("range", (0, 1)))
        _refuse_unused([key for key in given if key not in _OUTPUT_KEYS])
        if output.dtype not in (None, "uint16", "uint32", "uint64"):
            raise ValueError(f"has `dtype: {output.dtype}`; labels take uint64, uint32 or uint16")

    def with_threshold_on_0_to_1(self) -> Self:
        """Refuse any other threshold. It is for the validators of methods."""
        if not 0 <= self.threshold <= 1:
            raise ValueError("needs a `threshold` from 0 to 1, such as 0.4, also for uint8 values")
        return self

    @property
    def for_fragments(self) -> dict[str, Any]:
        """The settings on which a block's first fragments depend."""
        return self.model_dump(exclude={"min_size", "fill", "reuse", "memory", *self.later_keys})


def _settings_type(method: Any) -> type[SegmentConfig]:
    settings: type[SegmentConfig] = tables.load(tables.METHODS[method]).Settings
    return settings


def _check_is_one(entries: Sequence[Any], advice: str = "") -> None:
    if len(entries) > 1:
        raise ValueError(f"has {len(entries)} entries, but `segment` takes one{advice}")


def _refuse_unused(keys: Sequence[str]) -> None:
    if keys:
        raise ValueError(f"has `{keys[0]}`, which `segment` does not use; remove it")
