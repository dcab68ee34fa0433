"""volara-ml's `Predict` task. It skips the blocks that `./volara_logs` lists as done."""

import numcodecs
import zarr
from funlib.geometry import Coordinate
from volara.datasets import Raw
from volara_ml.blockwise import Predict
from volara_ml.models import TorchModel

from benchmarks.contestants.assignment import CODEC, Assignment


def main(task: Assignment) -> None:
    # volara creates the output itself, and has no setting for the codec.
    zarr.storage.default_compressor = numcodecs.get_codec(CODEC)
    model = TorchModel(
        save_path=task.pickled_net,
        in_channels=1,
        out_channels=task.channels,
        min_input_shape=Coordinate(task.input_shape),
        min_output_shape=Coordinate(task.tile),
        min_step_shape=Coordinate(task.tile),
        out_range=(0, 1),
    )
    predict = Predict(
        checkpoint=model,
        in_data=Raw(store=task.volume, scale_shift=(1 / 255, 0)),
        out_data=[Raw(store=task.output)],
    )
    # With worker processes, daisy 1 would listen on every interface.
    predict.run_blockwise(multiprocessing=False)


if __name__ == "__main__":
    main(Assignment.from_command_line())
