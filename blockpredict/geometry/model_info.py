"""What is known of a model without loading it: its identity, its geometry and its cost."""

from blockpredict.config import ModelConfig
from blockpredict.geometry.affinities import Offsets
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.cost import Cost
from blockpredict.geometry.mirroring import Mirroring
from blockpredict.geometry.planes import ORDERS, Planes
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.storage.records import Record


class ModelInfo(Record):
    """Which model it is, and what tracing found out about it."""

    digest: str
    kind: str
    members: int
    ndim: int
    axes: tuple[AxisGeometry, ...]
    inexact: tuple[str, ...]  # why the output can't equal one whole-volume pass
    measured: str | None
    cost: Cost
    statistics: dict[str, list[float]] | None = None
    # None if it can be swept. Earlier releases did not look, so there the worker finds out.
    why_no_sweep: str | None = None
    # See `Graph.outline`. Without it, a sweep's cost is taken to be that of tiles.
    outline: tuple[str, ...] = ()
    is_translated: bool = False  # to torch, from a format that has a runtime of its own
    why_untranslated: str | None = None
    why_one_size: str | None = None  # of a local model whose file has one shape
    # Whether it changes in place what is a copy in one memory layout, and an alias in another.
    needs_plain_layout: bool = False
    # If set, this many channels are averaged and resampled first, and activated last.
    logits: int | None = None
    voxel_sides: tuple[tuple[float, str], ...] = ()  # that the file names, with their units
    diameter: float | None = None  # this and the next are as in `Recipe`
    labels_diameter: float | None = None
    neighborhoods: tuple[Offsets, ...] = ()  # for each output; empty if none has affinities
    sample_shape: Triple | None = None  # of the tiles on which it is calibrated, if it ever is
    fixes_norms: bool = False  # whether `model.statistics` has replaced any norm

    def why_tiles(self, settings: ModelConfig) -> str | None:
        """Say why the model runs on tiles with these settings. Return None if it is swept."""
        if not settings.sweep:
            return "model.sweep is false"
        if settings.compile:
            return "model.compile is set"
        if self.inexact or settings.overlap is not None:
            return "the result depends on the tile"
        if any(axis.is_fixed for axis in self.axes):
            return ": ".join(filter(None, ["the model takes only one size", self.why_one_size]))
        return self.why_no_sweep

    def mirroring(self, settings: ModelConfig, input_shape: Triple) -> Mirroring:
        """Return the passes that `model.flips` asks for, on a first input of this shape."""
        flips = tuple("zyx".index(name) for name in settings.flips)
        by_tile = bool(self.inexact) and all(axis.is_fixed for axis in self.axes[-self.ndim :])
        given = settings.vectors or {}
        vectors = given.get("z", ()), given.get("y", ()), given.get("x", ())
        return Mirroring(flips, self.neighborhoods, by_tile, self.axes, input_shape, vectors)

    def planes(self, settings: ModelConfig, input_shape: Triple) -> Planes:
        """Return the orientations that `model.planes` asks for, each with its flips."""
        orders = [ORDERS[name] for name in settings.planes or ["yx"]]
        return Planes(orders, self.mirroring(settings, input_shape), settings.overlap)
