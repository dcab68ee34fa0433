"""`method: flows`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from blockpredict.errors import ConfigError, StopRunError, VolumeError, require_extra
from blockpredict.geometry.blocks import Triple, slices_of
from blockpredict.geometry.volume_info import Normalization
from blockpredict.tasks.segment.block_input import BlockInput
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.stages import Pass
from blockpredict.tasks.segment.stitching import StitchingMethod, StitchSettings
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.volume import Volume

_SCALE = 5  # Cellpose's flows are unit vectors times this
_DIAMETER = 30  # of the cells on which Cellpose's nets are trained
_DIAMETERS_OF_REACH = {2: 3, 3: 1.5}  # by the axes of the flows. Context costs more in 3D.
_MOST_REACH, _VOXELS_OF_SECTIONS, _VOXELS_IN_3D = 2048, 2**20, 2**22
_SURE_LOGIT, _SURE_VOXELS = 2, 200  # so many voxels above it tell the length of the flows


class FlowsSettings(StitchSettings):
    """For a Cellpose model's result: voxels that flow to one place are one cell.

    It takes a flow for each axis, in z, y, x order and about 5 long, and then the logit.

    1. Each foreground voxel takes `steps` steps of a fifth of its flow, interpolated linearly.
       Flows are 0 elsewhere. In 3D they are read up to half a voxel off centre, as Cellpose does.
    2. The voxels that end in each place are counted. A count above 10 that is highest in a box of 5
       is a seed.
    3. Seeds grow 5 times through counts above 2. The higher seed wins, on a tie the later. A voxel
       joins the seed at its end.
    4. Within sections, an object is dropped if the mean squared difference between its flows and
       those of its shape is above `flow_error`.
    5. Holes are filled, with all that lies in them. Then `min_size` applies.
    """

    later_keys = StitchSettings.later_keys | {"flow_error"}

    threshold: float = 0.0
    """Foreground is where the cell logit is above it."""
    min_size: NonNegativeInt = 15
    steps: Annotated[int, Field(ge=1, le=100_000)] = 200
    """How many steps each voxel takes."""
    reach: Annotated[int, Field(ge=1, le=_MOST_REACH)] | None = None
    """How far a voxel may move along each axis; else 3 diameters, or 1.5 for 3D flows."""
    flow_error: Annotated[float, Field(ge=0)] = 0.4
    """Within sections, objects with a larger one are dropped. 0 keeps all."""


class Flows(StitchingMethod[FlowsSettings]):
    """Cellpose's masks: finds where each voxel's flow ends, and then the cells of each block."""

    Settings = FlowsSettings

    @classmethod
    def default_block(cls, settings: FlowsSettings, volume: Volume, shape: Triple) -> Sequence[int]:
        """Sections have no context along z, so their blocks are wide and flat."""
        if volume.info.channels == 4:
            return capped(shape, _VOXELS_IN_3D)
        rows, columns = capped(shape[1:], _VOXELS_OF_SECTIONS)
        return _VOXELS_OF_SECTIONS // (rows * columns), rows, columns

    @property
    def axes(self) -> int:
        """How many flows the input has."""
        return self.plan.inputs[0].info.channels - 1

    @property
    def joins_sections(self) -> bool:
        return self.axes == 3 or self.stitches

    def resolved(self, volume: Volume) -> SegmentPlan:
        if self.axes not in (2, self.plan.ndim):
            in_3d = ", or four for 3D flows: z, y, x and the logit" * (self.plan.ndim == 3)
            raise ConfigError(
                f"segment.method flows takes three channels: the flows along y and x, and then the "
                f"logit{in_3d}. The input has {self.axes + 1}. Choose with input.channels."
            )
        diameter = volume.attributes.get("diameter")
        if not isinstance(diameter, int | float) or not 0 < diameter < math.inf:
            diameter = _DIAMETER
        default = min(math.ceil(_DIAMETERS_OF_REACH[self.axes] * diameter), _MOST_REACH)
        return self.plan.model_copy(update={"reach": self.settings.reach or default})

    def check(self, sample: InputSample) -> None:
        require_extra("numba", "segment")
        for key in {"stitch", "flow_error"}.intersection(self.settings.changed_keys()):
            if self.axes == 3 and getattr(self.settings, key):
                raise ConfigError(
                    f"segment.{key} is for flows within sections, but the input has 3D flows. "
                    "Remove the key."
                )
        boxes = [_meant(values.reshape(len(values), -1), how) for values, how in sample.boxes()]
        if boxes:
            self._check_values(np.concatenate(boxes, 1))

    def _check_values(self, values: NDArray[np.float32]) -> None:
        """Refuse a sample that can't be flows in Cellpose's scale, and a logit."""
        flows, logit = values[:-1], values[-1]
        if flows.min() >= 0 and np.count_nonzero(flows) > _SURE_VOXELS and values.max() <= 1:
            raise VolumeError(
                "The input's values are all from 0 to 1, but flows go from about -5 to 5. Predict "
                "with no activation, as float32 or with an output.range such as [-12, 12]."
            )
        if self.settings.threshold <= 0 < logit.min() < logit.max() <= 1:
            raise VolumeError(
                "The input's last channel is a probability, which is above segment.threshold "
                "everywhere. Give the logit, or set `threshold: 0.5`."
            )
        # Between cells, the flows are near 0 and the logit is far below.
        unsure = flows[:, abs(logit) < 0.5]
        if unsure.shape[1] > max(_SURE_VOXELS, len(logit) / 3) and np.median(unsure, 1).min() < -2:
            raise VolumeError(
                "The input's last channel looks like a flow, and an earlier one like the logit. "
                "Put the logit last, with input.channels."
            )
        lengths = np.linalg.norm(flows[:, logit > _SURE_LOGIT], axis=0)
        length = np.percentile(lengths, 90) if len(lengths) >= _SURE_VOXELS else _SCALE
        if not 0.3 * _SCALE < length < 5 * _SCALE:
            raise VolumeError(
                f"The flows within cells are about {length:.2g} long, but Cellpose's are {_SCALE}. "
                "Scale them with input.normalize: `{mean: 0, std: [0.2, 0.2, 1]}` turns two "
                "flows of length 1 into those, and keeps the logit."
            )

    @property
    def context(self) -> Triple:
        return self._around(self.plan.reach + 1)

    @property
    def shown(self) -> list[int]:
        return [self.axes]

    def other_thresholds(self) -> list[float]:
        return [self.settings.threshold + step for step in (-2, 2)]  # of a logit

    def fragment_settings(self) -> dict[str, Any]:
        return super().fragment_settings() | {"reach": self.plan.reach}

    def fingerprint(self) -> dict[str, Any]:
        return {"segment.reach": self.plan.reach}

    def own_passes(self) -> list[Pass]:
        # An object's voxels lie within `reach` of their ends, and those within 5 of its seed.
        whole = self._around(2 * (self.plan.reach + 5) if self._most_error else 0)
        return [
            Pass("ends", self.context, self.label_block, "", self.merge),
            Pass("cells", whole, self._cells, "merge", self.merge, self.report, "fragments"),
        ]

    def label_block(self, given: BlockInput) -> Fragments:
        """Make a fragment of the voxels that end in one place, named by its index."""
        from blockpredict.tasks.segment.kernels.dynamics import follow

        foreground = given.above(self.axes, self.settings.threshold)
        stored = np.stack([channel[foreground] for channel in given.values[:-1]])
        flows = _meant(stored, given.normalization, _SCALE)
        place = given.read, given.block, self.plan.shape
        ends, went_far = follow(flows, foreground, *place, self.settings.steps, self.plan.reach)
        ends, rows = np.unique(ends, return_inverse=True)
        labels = np.zeros(given.block.shape, np.min_scalar_type(len(ends)))
        labels[foreground[slices_of(given.block, given.read)]] = rows + 1
        fragments = Fragments.named(labels, ends, given.block, self.plan.shape)
        fragments.tables["far"] = np.bincount(rows[went_far], minlength=len(ends))
        return fragments

    def _cells(self, given: BlockInput) -> Fragments:
        from blockpredict.tasks.segment.kernels.cells import cells_of_block

        def flows(box: tuple[slice, ...]) -> NDArray[np.float32]:
            return _meant(given.values[:-1, *box], given.normalization, _SCALE)

        return cells_of_block(given, self.plan.reach, self.axes == 3, flows, self._most_error)

    def report(self, counters: Counter[str]) -> Iterator[str]:
        """Say how much was cut by `reach`. That stops the run, unless the config has set it."""
        if not counters["far voxels"]:
            return
        reach = self.plan.reach
        text = (
            f"{counters['far objects']:,} object(s) are too large for segment.reach {reach}, and "
            f"may be cut, split or lost: {counters['far voxels']:,} voxel(s) flowed that far. "
            f"Raise it, to {min(2 * reach, _MOST_REACH)} for example, and run with --overwrite."
        )
        if self.settings.reach is None:
            raise StopRunError(f"{text} To accept that and resume, set segment.reach to {reach}.")
        yield text

    @property
    def _most_error(self) -> float:
        """The highest flow error of an object that is kept, or 0 to keep all."""
        return self.settings.flow_error if self.axes == 2 else 0

    def _around(self, voxels: int) -> Triple:
        return voxels * (self.axes == 3), voxels, voxels


def _meant(stored: NDArray[Any], linear: Normalization, unit: int = 1) -> NDArray[np.float32]:
    """Return what the first channels stand for, in units. A value that is not finite is 0."""
    values = stored.astype(np.float32, order="C")
    for channel, scale, shift in zip(values, linear.scale, linear.shift, strict=False):
        channel *= scale
        channel += shift
    values[~(abs(values) < 1e30)] = 0  # larger ones could overflow in a difference
    values /= unit
    return values
