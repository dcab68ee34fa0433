"""One forward pass over a whole volume, written without any of blockpredict."""

import numpy as np
import torch


def whole_pass(net, raw, context, step, pad="zeros", normalize=lambda values: values / 255):
    """`raw` is ([c,] z, y, x). `context` is what the net crops on each side.

    It suits nets that accept twice the context plus any multiple of the step.
    """
    raw = raw[np.newaxis] if raw.ndim == 3 else raw
    shape = raw.shape[1:]
    widths = [(c, c + -n % s) for n, c, s in zip(shape, context, step, strict=True)]
    padded = np.pad(raw, [(0, 0), *widths], "constant" if pad == "zeros" else pad)
    with torch.no_grad():
        result = net(torch.from_numpy(normalize(padded.astype(np.float64))).float()[None])[0]
    return result[:, *map(slice, shape)].numpy()
