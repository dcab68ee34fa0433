"""Measures what it costs to resample while predicting, against predicting a resampled copy."""

import math
from pathlib import Path

import zarr

from benchmarks.contestants.assignment import CODEC
from benchmarks.jobs import SMALL, Shape
from benchmarks.limits.commands import COMMAND, Rows, measured, working_seconds, write_config
from benchmarks.materials import CUBES, materials_of, volume_of
from benchmarks.measuring import largest_difference
from blockpredict.config.loading import load_config
from blockpredict.tasks.task import sources_of

# The model's voxel size over the input's.
_FACTORS = {"shrunk by 1.15": 1.15, "shrunk by 2": 2, "enlarged by 2": 0.5}
# In uint8 levels. The copy is rounded to uint8, as a user's would be, and the net amplifies that.
_MOST_DIFFERENCE = 32


def against_a_copy(folder: Path, shape: Shape = (272, 272, 272)) -> Rows:
    """`shape` is what the model sees, so that each job has the same arithmetic."""
    model = materials_of(SMALL).model
    for number, (name, factor) in enumerate(_FACTORS.items()):
        volume = volume_of(tuple(math.floor(n * factor) for n in shape))
        resampling = model | {"voxel_size": [factor] * 3}
        direct = write_config(folder / f"direct-{number}", model=resampling, input=volume)
        copy = _write_copy(direct, folder / f"copy-{number}.zarr")
        on_copy = write_config(folder / f"on-copy-{number}", model=model, input=copy)
        ours, theirs = (measured([*COMMAND, "run", c]).seconds for c in (direct, on_copy))
        outputs = (
            zarr.open_array(c.parent / "out.zarr/prediction", mode="r") for c in (direct, on_copy)
        )
        if (difference := largest_difference(*outputs)) > _MOST_DIFFERENCE:
            raise RuntimeError(f"The output from the copy differs by {difference} levels.")
        yield (
            f"An input that is {name} as it is read, against a resampled copy",
            f"{ours / theirs:.2f} times the time ({ours:.1f} s and {theirs:.1f} s); "
            f"without start-up, {working_seconds(direct) / working_seconds(on_copy):.2f}",
        )


def _write_copy(config: Path, path: Path) -> Path:
    """Store what a job's model is fed, as uint8."""
    sources = sources_of(load_config(config))
    (fed,) = sources.inputs
    values = fed.read(fed.roi)[0].round().astype("uint8")
    sources.close()
    zarr.create_array(str(path), data=values, chunks=CUBES, compressors=CODEC, zarr_format=2)
    return path
