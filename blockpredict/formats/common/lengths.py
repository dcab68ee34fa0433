"""The unit of an output's voxel size, for formats that have a unit of their own."""

from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError
from blockpredict.plans import Plan


def known_units(plan: Plan, path: str) -> str | None:
    """Return None if the voxel size is 1, and so unknown. Refuse any other that has no unit."""
    info = plan.base
    if plan.units or set(info.voxel_size) == {1}:
        return plan.units
    source = info.origins["voxel_size"]
    is_daisys = "`resolution`" in source or "`voxel_size`" in source  # which hold whole nm
    if is_daisys and all(float(side).is_integer() for side in info.voxel_size):
        return "nm"
    raise ConfigError(
        f"{path} needs the unit of the voxel size, but the input's, "
        f"{format_list(info.voxel_size[-plan.ndim :])}, has none. Set input.units, such as nm."
    )
