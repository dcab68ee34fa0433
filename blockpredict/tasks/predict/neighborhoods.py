"""Which of a model's results hold affinities, and with which offsets."""

from collections.abc import Sequence

from blockpredict.config import Config, key_of
from blockpredict.errors import ConfigError
from blockpredict.geometry.affinities import Offsets
from blockpredict.geometry.blocks import triple

Select = int | str | None


def neighborhoods(config: Config, ndim: int, channels: Sequence[int]) -> tuple[Offsets, ...]:
    """Return the offsets for each output, or () if none has any.

    `channels` counts those of the result that each output selects.
    """
    heads = {output.select: count for output, count in zip(config.output, channels, strict=True)}
    named: dict[Select, Offsets] = {}
    for index, output in enumerate(config.output):
        if output.neighborhood is not None:
            key = f"{key_of('output', index, len(config.output))}.neighborhood"
            own = _in_3d(key, output.neighborhood, ndim, heads[output.select])
            if named.setdefault(output.select, own) != own:
                raise ConfigError(
                    f"{key} differs from that of an earlier output of the same result. Give the "
                    "offsets of the model's channels, whichever of them the output keeps."
                )
    rest = {select: count for select, count in heads.items() if select not in named}
    if config.model.neighborhood and rest:
        offsets = _in_3d("model.neighborhood", config.model.neighborhood, ndim, max(channels))
        if offsets not in named.values():
            named[_head_of(offsets, rest)] = offsets
    each = tuple(named.get(output.select, ()) for output in config.output)
    return each if any(each) else ()


def _head_of(offsets: Offsets, heads: dict[Select, int]) -> Select:
    """Return the model's only result, or the one that has a channel for each offset."""
    fitting = [select for select, count in heads.items() if select is None or count == len(offsets)]
    if len(fitting) != 1:
        counts = ", ".join(f"`select: {select}` has {count}" for select, count in heads.items())
        raise ConfigError(
            f"It is unclear which of the model's results holds the {len(offsets)} affinities of "
            f"model.neighborhood: of channels, {counts}. Give the offsets as output.neighborhood, "
            "in the output that holds them, or remove the key if none does."
        )
    return fitting[0]


def _in_3d(key: str, offsets: Sequence[Sequence[int]], ndim: int, channels: int) -> Offsets:
    if len(offsets) > channels:
        raise ConfigError(
            f"{key} has {len(offsets)} offsets, but the model gives {channels} "
            "channel(s). Give one offset for each affinity channel."
        )
    for offset in offsets:
        if len(offset) < ndim or any(offset[:-ndim]):
            raise ConfigError(
                f"{key} has {list(offset)}, but the model is {ndim}D. "
                f"Give {', '.join('zyx'[-ndim:])}."
            )
    return tuple(triple([0, *offset][-3:]) for offset in offsets)
