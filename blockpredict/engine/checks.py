"""Checking passes on real data against other passes that must compute the same voxels."""

from collections.abc import Sequence

from torch import Tensor

from blockpredict.engine.agreement import disagreement, scale_of
from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.inference import Inference
from blockpredict.engine.network import Network
from blockpredict.errors import StopRunError
from blockpredict.geometry.receptive_field import Tile
from blockpredict.geometry.tiling import check_tile_of, octants_of

_FIXED_TILES = "set model.input_shape and model.overlap, and use --overwrite."
# For one part of a pass: each output from that pass, and from a smaller pass.
Pairs = list[tuple[Tensor, Tensor]]


class SelfCheck:
    """Stops the run if a result depends on the tile in which it was computed.

    Tracing may have missed what makes a model do so. And a GPU has kernels for each shape, of
    which some have been wrong in a part of a large tensor.
    """

    def __init__(self, inference: Inference, network: Network, feeder: Feeder) -> None:
        self._inference, self._network, self._feeder = inference, network, feeder
        self._trust = network.trust
        self._checks_model = not (inference.model.inexact or self._trust.is_timed)
        self._checks_kernels = not (network.device.type == "cpu" or self._trust.is_timed)

    def check_model(self, tile: Tile, results: Sequence[Tensor], is_middle: bool) -> None:
        """Compare the middle tile of a region with a small, shifted tile, until that has passed.

        A geometry that was measured on noise may not hold on other data. So then all of the first
        tile is compared, and the checks go on: for each tile, or for each region of fixed tiles.
        """
        model, tilers = self._inference.model, self._inference.tilers()
        is_first = not self._trust.model
        is_due = is_middle and is_first
        if model.measured:
            is_due = is_middle or not any(axis.is_fixed for axis in model.axes)
        check_tile = check_tile_of(tile, tilers) if is_due and self._checks_model else None
        if check_tile is None or not self._compare(tile, results, check_tile):
            return
        for octant in octants_of(tile, tilers) if model.measured and is_first else ():
            self._compare(tile, results, octant)
        self._trust.model = True

    def _compare(self, tile: Tile, results: Sequence[Tensor], check_tile: Tile) -> bool:
        """Stop the run if two tiles disagree. Return False if blank input may have hidden that."""
        inputs = self._feeder.tiles(self._feeder.read([check_tile]), [check_tile])
        is_blank = _is_blank(inputs)
        if is_blank and not self._inference.model.measured:
            return False
        outputs = zip(results, self._run(inputs), self._network.least_scales, strict=True)
        for own, other, least in outputs:
            pair = _shared_voxels(tile, own, check_tile, other[0])
            scale = max(least, scale_of(own[:, *tile.crop]))
            if difference := self._difference(pair, scale):
                raise StopRunError(
                    f"The plan says exact, but two overlapping tiles disagree by {difference:.3g}: "
                    "the model's result depends on the tile, or on chance. To run it on fixed "
                    f"tiles, {_FIXED_TILES}"
                )
        return not is_blank

    def check_kernels(
        self, raw: RawInput, tiles: Sequence[Tile], results: Sequence[Tensor]
    ) -> None:
        """On a GPU, compute all of the first pass of each shape again, in smaller passes."""
        shape = (len(tiles), *tiles[0].read.shape)
        if not self._checks_kernels or shape in self._trust.shapes:
            return
        self._trust.passes[shape] += 1
        # Blank input can hide a fault, so the check is then repeated, ever more rarely.
        if self._trust.passes[shape].bit_count() > 1:
            return
        if len(tiles) == 1 and not self._inference.model.inexact:
            parts, blank = self._in_octants(tiles[0], results)
        else:
            parts, blank = self._in_smaller_batches(self._feeder.tiles(raw, tiles), results)
        for index, pairs in enumerate(zip(*parts, strict=True)):
            scale = max(self._network.least_scales[index], *(scale_of(b) for _, b in pairs))
            if difference := max(self._difference(pair, scale) or 0 for pair in pairs):
                raise StopRunError(
                    f"A pass on {len(tiles)} x {list(shape[1:])} voxels and smaller tiles disagree "
                    f"by {difference:.3g}. Either the GPU's kernels are wrong at this size: "
                    "upgrade torch, or lower blocks.shape and use --overwrite. Or the model's "
                    f"result depends on the tile: {_FIXED_TILES}"
                )
        if not blank:
            self._trust.shapes.add(shape)

    def _in_octants(self, tile: Tile, results: Sequence[Tensor]) -> tuple[list[Pairs], bool]:
        """Recompute a tile in octants. Return their pairs, and whether any input was blank."""
        parts, blank = [], False
        if octants := octants_of(tile, self._inference.tilers()):
            raw = self._feeder.read(octants)
            for octant in octants:
                inputs = self._feeder.tiles(raw, [octant])
                blank = blank or _is_blank(inputs)
                both = zip(results, self._run(inputs), strict=True)
                parts.append([_shared_voxels(tile, a[0], octant, b[0]) for a, b in both])
        return parts, blank

    def _in_smaller_batches(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor]
    ) -> tuple[list[Pairs], bool]:
        """Recompute a batch tile by tile, or a 2D model's sections in two halves.

        Return the pairs of each part, and whether any input was blank.
        """
        tiles, _, sections, *_ = inputs[0].shape
        if tiles > 1:
            size, axis = 1, 0
        elif self._inference.model.ndim == 2 and sections > 1 and self._network.takes_batches:
            size, axis = (sections + 1) // 2, 2
        else:
            return [], False  # nothing smaller has the same result
        parts, blank = [], False
        for part in zip(*(x.split(size, axis) for x in (*inputs, *results)), strict=True):
            fed, own = part[: len(inputs)], part[len(inputs) :]
            blank = blank or _is_blank(fed)
            parts.append([(a[0], b[0]) for a, b in zip(own, self._run(fed), strict=True)])
        return parts, blank

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._network.uncompiled():
            return self._network(inputs)

    def _difference(self, pair: tuple[Tensor, Tensor], scale: float) -> float | None:
        return disagreement(*pair, self._network.tolerance, scale)


def _is_blank(inputs: Sequence[Tensor]) -> bool:
    return all(x.amin() == x.amax() for x in inputs)


def _shared_voxels(tile: Tile, own: Tensor, part: Tile, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return the voxels that `part` keeps, from `tile`'s result and from its own."""
    spans = (
        span._replace(keep_from=kept.keep_from, keep_to=kept.keep_to)
        for span, kept in zip(tile.spans, part.spans, strict=True)
    )
    return own[:, *Tile(tuple(spans)).crop], other[:, *part.crop]
