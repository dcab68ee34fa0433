"""`model.flips` for a model on fixed tiles: each tile is mirrored."""

from collections.abc import Sequence

import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.inference import NetworkSpec
from blockpredict.engine.mirror_mean import MirrorMean, flipped, negated
from blockpredict.engine.network import Network
from blockpredict.geometry.mirroring import Mirroring
from blockpredict.models.loaded import LoadedModel


class MirroredNetwork(Network):
    """A network whose result for a tile is the mean over the tile's mirror images."""

    def __init__(
        self, spec: NetworkSpec, model: LoadedModel, device: torch.device, mirroring: Mirroring
    ) -> None:
        self._mirroring: Mirroring | None = None  # plain passes are enough for the warm-up
        super().__init__(spec, model, device)
        self._mirroring = mirroring

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._mirroring is None:
            return super().__call__(inputs)
        sizes = zip(self.spec.model.axes, inputs[0].shape[2:], strict=True)
        tile = Roi((0, 0, 0), [axis.output_size(n) for axis, n in sizes])
        mean = MirrorMean(self._mirroring, [head.channels for head in self.spec.heads], tile, tile)
        for mirror in self._mirroring.mirrors:
            values = super().__call__([flipped(x, mirror) for x in inputs])
            mean.add(
                mirror, tile, negated(values, self.spec.heads, self._mirroring.vectors, mirror)
            )
        return mean.finish()
