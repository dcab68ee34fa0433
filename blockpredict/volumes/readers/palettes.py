"""Images whose values are indices into a table of colours."""

import numpy as np

from blockpredict.volumes.stored import Doubt


def palette_doubts(colours: np.ndarray) -> tuple[Doubt, ...]:
    """Return a doubt unless each row of red, green and blue is the grey of its own index."""
    if (colours == np.arange(len(colours))[:, np.newaxis]).all():
        return ()
    return (Doubt("has a palette, so its values are indices and not colours", "normalize"),)
