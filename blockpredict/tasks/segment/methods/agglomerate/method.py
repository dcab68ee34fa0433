"""`method: agglomerate`."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from blockpredict.config import SegmentConfig
from blockpredict.config.fields import Neighbor
from blockpredict.errors import ConfigError, require_extra
from blockpredict.geometry.blocks import Triple
from blockpredict.tasks.segment.block_input import BlockInput, fraction
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.merging import FragmentTables, Tables
from blockpredict.tasks.segment.method import Method
from blockpredict.tasks.segment.methods.agglomerate.merge_tree import MergeTree, open_contacts
from blockpredict.tasks.segment.numbering import Objects
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.volumes.volume import Volume

Offsets = tuple[tuple[int, ...], ...]  # each of two or three axes


class AgglomerateSettings(SegmentConfig):
    """For neurons: a watershed of affinities or boundaries, merged by mean affinity.

    Each two neighbours have an edge, which weighs their affinity from 0 to 255, or with
    `boundaries` 255 less the larger value. An edge to a masked voxel weighs 0.

    1. A voxel's height is the sum of its edges. At a face of the volume, its one edge on that axis
       counts twice. Height 0 is background.
    2. Each height becomes the sum over a box of radius `smooth`, with the values at the faces
       repeated outward. Background stays background.
    3. An edge is firm for a voxel if it weighs at least half as much as its strongest. A voxel
       links to its highest neighbour across a firm edge if that is higher than itself, on a tie to
       the first. Neighbours that both have no such link are linked if their edge is firm for both.
       The linked sets are the fragments. Firm edges keep a thin object from climbing into a thick
       one. `per_section` leaves z out of these three steps.
    4. The score of two objects that touch is the mean of all edges between them. While any is above
       `threshold`, the two with the highest merge. On a tie, the pair goes first whose first edge
       has the first voxel, and then the earlier axis.
    """

    later_keys = frozenset({"threshold", "floor"})

    boundaries: bool = False
    """The input is one channel that is high between objects. 1 less its value is used."""
    neighborhood: tuple[Neighbor, ...] = ()
    """The offset of each affinity, as for a model; else the input's attribute. With `boundaries`,
    the axes along which voxels are joined."""
    smooth: Annotated[int, Field(ge=0, le=32)] | None = None
    """The radius, up to 32, over which heights are summed; else 1. More gives fewer fragments."""
    per_section: bool = False
    """Make fragments within each section."""
    floor: Annotated[float, Field(ge=0)] | None = None
    """Where merging stops; else half the threshold. Any threshold from there up only relabels."""

    @model_validator(mode="after")
    def _threshold_of_affinities(self) -> Self:
        if self.floor and self.floor > self.threshold:
            raise ValueError("has a `floor` above its `threshold`; lower it, or leave it out")
        return self.with_threshold_on_0_to_1()


class Agglomerate(Method[AgglomerateSettings]):
    """Finds the basins of a watershed, and merges them by their mean affinity."""

    Settings = AgglomerateSettings

    def resolved(self, volume: Volume) -> SegmentPlan:
        """Find the channel, and the sign of its offset, that weighs the edges along each axis."""
        settings, shape = self.settings, self.plan.shape
        if settings.boundaries:
            given = settings.neighborhood or ((1, 0, 0), (0, 1, 0), (0, 0, 1))
        else:
            given = _affinity_offsets(
                settings.neighborhood, volume, self.plan.config.input[0].channels
            )
        offsets = [(0, *row)[-3:] for row in given]
        edges = []
        for axis, name in enumerate("zyx"):
            units = {tuple(sign * (d == axis) for d in range(3)): sign for sign in (-1, 1)}
            edge = next(((c, units[row]) for c, row in enumerate(offsets) if row in units), None)
            if edge is None and shape[axis] > 1 and not (axis == 0 and settings.per_section):
                alone = " To segment each section alone, set segment.per_section." * (axis == 0)
                raise ConfigError(
                    f"No affinity joins neighbouring voxels along {name}. Check the neighborhood "
                    f"and input.channels.{alone}"
                )
            edges.append((0, 1) if edge and settings.boundaries else edge)
        return self.plan.model_copy(update={"edges": tuple(edges)})

    def check(self, sample: InputSample) -> None:
        require_extra("numba", "segment")
        if self.settings.boundaries:
            sample.check_channels(1, "one channel of boundaries")
        sample.check_probabilities(self.shown)

    @property
    def smooth(self) -> int:
        """`segment.smooth`, or its default in the release that made the fragments."""
        return int(self.plan.firm_edges) if self.settings.smooth is None else self.settings.smooth

    @property
    def context(self) -> Triple:
        reach = 3 + self.smooth
        return reach, reach, reach

    @property
    def joins_sections(self) -> bool:
        return self.plan.edges[0] is not None

    @property
    def usual_fill(self) -> int:
        """Saturated boundaries leave their voxels, and those beside them, with no fragment."""
        return 8 * self.settings.boundaries

    @property
    def shown(self) -> list[int]:
        return sorted({edge[0] for edge in self.plan.edges if edge}) or [0]

    def fragment_settings(self) -> dict[str, Any]:
        rule = {"firm_edges": True} if self.plan.firm_edges else {}
        return super().fragment_settings() | {"smooth": self.smooth} | rule

    def fingerprint(self) -> dict[str, Any]:
        return {
            "the affinities' channels and signs": self.plan.edges,
            "segment.smooth": self.smooth,
        }

    def label_block(self, given: BlockInput) -> Fragments:
        from blockpredict.tasks.segment.kernels.basins import basin_fragments

        axes = [axis for axis, edge in enumerate(self.plan.edges) if edge]
        place = given.read, given.block, self.plan.shape
        return basin_fragments(
            self._weights(given), *place, axes, self.smooth, self.settings.per_section
        )

    def merge(self, fragments: FragmentTables) -> Objects:
        threshold = 255 * fraction(self.settings.threshold)
        tree = MergeTree.reaching(threshold, self.floor, fragments)
        return tree.objects(threshold, self.settings.min_size)

    def contacts_left(self, tables: Tables) -> int:
        return len(open_contacts(tables, self.floor))

    @property
    def floor(self) -> Fraction:
        """`segment.floor` or its default, from 0 to 255."""
        floor, threshold = self.settings.floor, self.settings.threshold
        return 255 * (fraction(threshold) / 2 if floor is None else fraction(floor))

    def _weights(self, given: BlockInput) -> NDArray[np.uint8]:
        """Return the weight of each edge at its lower voxel. One to a masked voxel weighs 0."""
        weights = np.zeros((3, *given.read.shape), np.uint8)
        for axis, edge in enumerate(self.plan.edges):
            if edge is None:
                continue
            channel, sign = edge
            values = np.moveaxis(given.as_uint8(channel, self.settings.boundaries), axis, 0)
            own = np.moveaxis(weights[axis], axis, 0)[:-1]
            if self.settings.boundaries:
                own[:] = 255 - np.maximum(values[:-1], values[1:])
            else:
                own[:] = values[:-1] if sign > 0 else values[1:]
            if given.inside is not None:
                inside = np.moveaxis(given.inside, axis, 0)
                own *= inside[:-1] & inside[1:]
        return weights


def _affinity_offsets(given: Offsets, volume: Volume, channels: Sequence[int] | None) -> Offsets:
    """Return the offset of each channel that is read, by the config or the input's attribute."""
    try:
        rows = [tuple(map(int, row)) for row in volume.attributes.get("neighborhood", ())]
    except (TypeError, ValueError):
        rows = []
    stored = tuple(rows[c] if c < len(rows) else () for c in channels or range(len(rows)))
    if not (given or rows):
        raise ConfigError(
            "The offsets of the input's affinities are unknown, and a wrong sign would go "
            "unnoticed. Give them as in training: segment.neighborhood: [[-1, 0, 0], [0, -1, 0], "
            "[0, 0, -1]]. For one channel of boundaries, set segment.boundaries: true."
        )
    if any(b and (0, *a)[-3:] != (0, *b)[-3:] for a, b in zip(given, stored, strict=False)):
        raise ConfigError(
            f"segment.neighborhood is {list(map(list, given))}, but the input's attribute says "
            f"{list(map(list, stored))}. Remove the key, or correct the attribute."
        )
    offsets = given or stored
    if len(offsets) > volume.info.channels:
        raise ConfigError(
            f"The neighborhood has {len(offsets)} offsets, but the input has "
            f"{volume.info.channels} channel(s). Give one offset for each affinity."
        )
    return offsets
