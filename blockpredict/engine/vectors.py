"""`model.vectors`: turning the channels that hold a direction back from a view of the volume.

Tensors are (..., channel, z, y, x), one for each head.
"""

from collections.abc import Sequence

from torch import Tensor

from blockpredict.engine.inference import Head
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.mirroring import Mirror
from blockpredict.geometry.planes import Planes


def negated(
    values: Sequence[Tensor],
    heads: Sequence[Head],
    vectors: Sequence[Sequence[int]],
    mirror: Mirror,
) -> list[Tensor]:
    """Negate the channels that point along a mirrored axis of the model."""
    reversed_channels = {channel for axis in mirror for channel in vectors[axis]}
    results = []
    for own, head in zip(values, heads, strict=True):
        result = own.clone() if reversed_channels.intersection(head.channels) else own
        for part, channel in zip(result.unbind(-4), head.channels, strict=True):
            if channel in reversed_channels:
                # The sigmoid of -v is 1 minus that of v.
                part.neg_().add_(int(head.activation == "sigmoid"))
        results.append(result)
    return results


def along_volume_axes(
    values: Sequence[Tensor], heads: Sequence[Head], planes: Planes, order: Triple
) -> Sequence[Tensor]:
    """Move one plane's components to the channels of the volume's axes.

    They are weighted so that the mean of all planes is that of the planes that contain the axis.
    """
    if not planes.turns_vectors:
        return values
    vectors, results = planes.mirroring.vectors, [own.clone() for own in values]
    for result, own, head in zip(results, values, heads, strict=True):
        for part, channel in zip(result.unbind(-4), head.channels, strict=True):
            axis = next((axis for axis in range(3) if channel in vectors[axis]), None)
            if axis == order[0]:
                part.zero_()
            elif axis is not None:
                source = vectors[order.index(axis)][vectors[axis].index(channel)]
                weight = len(planes.orders) / len(planes.containing(axis))
                part.copy_(own.select(-4, head.channels.index(source))).mul_(weight)
    return results
