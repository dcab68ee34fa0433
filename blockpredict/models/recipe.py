"""What a model's file says of how to run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from blockpredict.config import NormalizeConfig


@dataclass(frozen=True)
class Classes:
    """A result that holds the logits of classes. They are averaged and resampled, then activated.

    An output is their labels on the input's grid, unless its keys ask for probabilities.
    """

    region_labels: tuple[int, ...] = ()  # what each channel paints, if the classes may overlap


@dataclass(frozen=True)
class Recipe:
    """A model's own way of predicting. A key that the config sets overrides the field."""

    normalize: NormalizeConfig | Literal["zscore", "none"] | None = None  # for every input
    # Given the number of inputs, how the file says to pad each: an `input.pad` or a description.
    pads: Callable[[int], Sequence[str | None]] = lambda count: [None] * count
    context: tuple[int, ...] | None = None  # to discard of a fixed tile, in input voxels
    overlap: float | None = None
    windows: Literal["monai", "nnunet", "cellpose"] = "monai"  # whose blended tiles it gets
    flips: tuple[str, ...] = ()
    vectors: Mapping[str, tuple[int, ...]] | None = None
    classes: Classes | None = None
    most_channels: int | None = None  # set if it takes one input, of up to so many
    diameter: float | None = None  # of the cells that the net takes, in its pixels
    labels_diameter: float | None = None  # of those in training, before they were resized to that
    is_on_input_grid: bool = False  # the default of `output.grid`
    knows_axes: bool = False  # whether these fields depend on their order
    voxel_sides: tuple[tuple[float, str], ...] = ()  # with their units; offered, never applied
