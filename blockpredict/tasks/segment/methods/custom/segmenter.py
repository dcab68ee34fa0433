"""The user's function from an image to labels: loading it, hashing it, and checking its results."""

import copy
import inspect
import os
from collections.abc import Callable
from contextlib import chdir, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from blockpredict.config.settings_files import SettingsFiles
from blockpredict.config.user_code import exit_as_error, imported
from blockpredict.errors import ConfigError, StopRunError, describe
from blockpredict.tasks.segment.fragments import Labels

# Libraries in other languages read these from a model's folder, unseen.
_WEIGHTS = (".h5", ".hdf5", ".keras", ".pb", ".onnx", ".safetensors")
_CONTRACT = "It takes only segment.args, and returns a function from an image to labels."


@dataclass(frozen=True)
class Segmenter:
    """What `segment.factory` has returned, with the files that it is made from and their hash."""

    function: Callable[[NDArray[np.float32]], Any]
    files: tuple[str, ...]
    digest: str

    @classmethod
    def load(
        cls, factory: str, args: dict[str, Any], workdir: str | None, device: str
    ) -> "Segmenter":
        # TensorFlow would take all of every GPU's memory, in the scheduler too.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        with imported(factory, "segment.factory") as (make, code):
            given = {"device": device, **args} if _takes_device(make) else args
            for _ in range(2):
                named = SettingsFiles(args, workdir, _WEIGHTS)
                try:
                    with chdir(workdir) if workdir else nullcontext(), named.watching():
                        function = make(**copy.deepcopy(given))
                except (Exception, SystemExit) as error:
                    raise ConfigError(
                        f"segment.factory: {factory}, called with {given or 'no arguments'}, "
                        f"failed with {describe(error)}\n{_CONTRACT}"
                    ) from error
                if not named.created_any:  # such as a download, which workers will read
                    break
        if not callable(function):
            raise ConfigError(
                f"segment.factory: {factory} returned a {type(function).__name__}. {_CONTRACT}"
            )
        sources = code.beside | code.further
        digests = sorted(map(_digest, sources)) + list(map(_digest, named.files()))
        files = tuple(sorted(map(str, {*sources, *named.sources()})))
        return cls(function, files, xxhash.xxh3_128_hexdigest("".join(digests).encode()))

    def labels(self, image: NDArray[np.float32], where: str) -> Labels:
        """Segment a c, z, y, x image. No label is higher than its number of voxels."""
        with exit_as_error():
            result = self.function(image)
        result = result.detach().cpu() if hasattr(result, "detach") else result  # a torch tensor
        if fault := _fault(result, image.shape[1:]):
            raise StopRunError(
                f"The function of segment.factory was given an image of shape {list(image.shape)} "
                f"(c, z, y, x) at {where}, and returned {fault}."
            )
        labels = np.asarray(result).reshape(image.shape[1:])
        if labels.max() > labels.size:
            labels = np.unique(np.append(labels.dtype.type(0), labels)).searchsorted(labels)
        return labels.astype(np.min_scalar_type(labels.max()))


def _fault(result: Any, shape: tuple[int, ...]) -> str | None:
    """Say why a result is not the labels of an image of this shape, and what to return."""
    if not hasattr(result, "__array__"):
        what = "None" if result is None else f"a {type(result).__name__}"
        return f"{what}. Return the array of labels alone"
    labels = np.asarray(result)
    allowed = [shape, (1, *shape), *[shape[1:]] * (shape[0] == 1)]
    if labels.shape not in allowed:
        return f"the shape {list(labels.shape)}. Return a label for each voxel: {list(shape)}"
    if labels.dtype.kind not in "iu":
        return (
            f"{labels.dtype} values. Return integers, with an id for each object and 0 for "
            "background; scipy.ndimage.label makes those from a mask"
        )
    return f"the label {labels.min()}. Return 0 for background" if labels.min() < 0 else None


def _takes_device(factory: Callable[..., Any]) -> bool:
    try:
        return "device" in inspect.signature(factory).parameters
    except ValueError:  # compiled code may have no signature
        return False


def _digest(file: Path) -> str:
    hashed = xxhash.xxh3_128()
    with file.open("rb") as opened:
        while piece := opened.read(1 << 22):
            hashed.update(piece)
    return hashed.hexdigest()
