"""A gunpowder pipeline that ends in `Scan`, in one process."""

from pathlib import Path

import gunpowder as gp
import numpy as np
import zarr

from benchmarks.contestants.assignment import Assignment
from benchmarks.contestants.torch_executor import load_net


class Quantize(gp.BatchFilter):
    """A gunpowder node that turns probabilities into uint8."""

    def __init__(self, key: gp.ArrayKey) -> None:
        self.key = key

    def setup(self) -> None:
        spec = self.spec[self.key].copy()
        spec.dtype = np.uint8
        self.updates(self.key, spec)

    def process(self, batch: gp.Batch, request: gp.BatchRequest) -> None:
        array = batch[self.key]
        array.data = np.rint(array.data * 255).astype(np.uint8)
        array.spec.dtype = np.uint8


def main(task: Assignment) -> None:
    raw, prediction = gp.ArrayKey("RAW"), gp.ArrayKey("PREDICTION")
    volume, output = Path(task.volume), Path(task.output)
    shape = zarr.open_array(task.volume, mode="r").shape
    task.create_output(shape)
    whole = gp.ArraySpec(roi=gp.Roi((0, 0, 0), shape), voxel_size=gp.Coordinate(1, 1, 1))

    tile = gp.BatchRequest()
    tile.add(raw, gp.Coordinate(task.input_shape))
    tile.add(prediction, gp.Coordinate(task.tile))
    pipeline = (
        gp.ZarrSource(
            str(volume.parent), {raw: volume.name}, {raw: gp.ArraySpec(interpolatable=True)}
        )
        + gp.Pad(raw, gp.Coordinate(task.context))
        + gp.Normalize(raw)
        + gp.Unsqueeze([raw])
        + gp.Unsqueeze([raw])
        + gp.torch.Predict(
            load_net(task), {0: raw}, {0: prediction}, {prediction: whole}, device=task.device
        )
        + gp.Squeeze([prediction])
        + Quantize(prediction)
        + gp.ZarrWrite({prediction: output.name}, store=str(output.parent))
        + gp.Scan(tile)
    )
    with gp.build(pipeline):
        pipeline.request_batch(gp.BatchRequest())  # an empty request scans all, and keeps nothing


if __name__ == "__main__":
    main(Assignment.from_command_line())
