"""The keys of `output.table`, and the names of its columns."""

import itertools
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from blockpredict.config import Line, MeasuredConfig, Section
from blockpredict.config.fields import Location, as_mapping
from blockpredict.storage.table_files import checked_table_path

PLACES = ("centroid", "begin", "end", "point")
STATISTICS = ("mean", "std", "min", "max")


def _by_name(volumes: Any) -> Any:
    if not isinstance(volumes, dict | None):
        raise ValueError("must give each volume a name, as in {raw: raw.zarr}")
    return {
        str(name): {"path": each} if isinstance(each, list) else as_mapping(each)
        for name, each in (volumes or {}).items()  # a name may be a wavelength
    }


_Volumes = Annotated[
    dict[Line, MeasuredConfig],
    BeforeValidator(_by_name, dict[Any, str | tuple[str, ...] | MeasuredConfig] | None),
]


class TableConfig(Section):
    """A table's file, and the volumes that it measures. These are the columns:

    - `t`: only for a time-lapse, the place on the output's time axis, from 0.
    - `id`, `voxels`: the label, and how many voxels have it.
    - `volume`: in `units` cubed, or squared for a 2D image.
    - `centroid_z`, `_y`, `_x`: the mean of the voxels' centres, in world units.
    - `begin_z` to `end_x`: the outer faces of the bounding box.
    - `units`: the input's.
    - `point_z`, `_y`, `_x`: the centre of the object's voxel that is nearest to its centroid in
      world units, on a tie the first.
    - `NAME_mean`, `_std`, `_min`, `_max`: for `intensity`, of the stored values. `std` divides by
      the count. Several channels give `NAME_c0_mean` and so on, by their numbers in the file.
    - `NAME`, `NAME_share`: for `within`, the label under most of the object's voxels, which may be
      0, on a tie the smallest; and the share of those voxels.

    A CSV file has 12 digits. A name or unit that a spreadsheet would take for a formula gets a
    leading `'`.
    """

    path: Annotated[Location, AfterValidator(checked_table_path)]
    """A local `.csv` or `.parquet` file."""
    intensity: _Volumes = Field(default={})
    """`{NAME: volume}`: images to measure in each object. A volume is a path or a mapping."""
    within: _Volumes = Field(default={})
    """The same for labels, such as an atlas, in which each object is looked up."""

    @model_validator(mode="after")
    def _distinct_columns(self) -> Self:
        names = ["t", "id", "voxels", "volume", "units"]
        names += map("_".join, itertools.product(PLACES, "zyx"))
        names += map("_".join, itertools.product(self.intensity, STATISTICS))
        names += [name + end for name in self.within for end in ("", "_share")]
        for name in names:
            of_channel = re.fullmatch(rf"(.*)_c\d+_({'|'.join(STATISTICS)})", name)
            if names.count(name) > 1 or (of_channel and of_channel[1] in self.intensity):
                raise ValueError(f"would have two columns `{name}`; rename a volume")
        if any(len(set(v.channels or ())) < len(v.channels or ()) for v in self.intensity.values()):
            raise ValueError("names a channel of one volume twice; remove one")
        return self

    def as_plain_data(self) -> Any:
        """Return a path alone as text, as stored plans have it."""
        return self.model_dump(exclude_defaults=True) if self.names else self.path

    @property
    def names(self) -> list[tuple[str, str]]:
        """The kind and the name of each volume, in the order of `Config.measured`."""
        return [(kind, name) for kind in ("intensity", "within") for name in getattr(self, kind)]
