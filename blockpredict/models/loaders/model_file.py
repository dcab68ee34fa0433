"""Identifies a model file by its content, since trainers use the suffix `.pt` for every kind."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from blockpredict import tables
from blockpredict.config import is_url
from blockpredict.errors import ModelError, describe

_PICKLE_BYTES = 2**18
_NOT_MODELS = {
    b"version https://git-lfs": "is a git-lfs pointer, not the file. Fetch it with `git lfs pull`.",
    b"\x89HDF": "is an HDF5 file, as Keras saves. Convert the model to ONNX, with tf2onnx.",
    b"<": "is a web page, as a failed download leaves. Download the file again.",
}


@dataclass(frozen=True)
class ModelFile:
    """A file or folder that may hold a model. Each part of it is read when it is first needed."""

    path: Path

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file."""
        if self.path.is_dir():
            return b""
        with self.path.open("rb") as file:
            return file.read(32)

    @cached_property
    def children(self) -> list[str]:
        """The names in a folder."""
        return sorted(child.name for child in self.path.iterdir()) if self.path.is_dir() else []

    @cached_property
    def zipped(self) -> set[str]:
        """The names in the top two levels of a zip archive."""
        if not self.head.startswith(b"PK"):
            return set()
        with zipfile.ZipFile(self.path) as archive:
            members = map(PurePosixPath, archive.namelist())
        return {member.name for member in members if len(member.parts) <= 2}

    @cached_property
    def pickle(self) -> bytes:
        """The start of the pickle in a file of `torch.save`. It has the names of the weights."""
        if "data.pkl" in self.zipped:
            with zipfile.ZipFile(self.path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                with archive.open(name) as member:
                    return member.read(_PICKLE_BYTES)
        if not self.head.startswith(b"\x80"):  # bare, before torch 1.6
            return b""
        with self.path.open("rb") as file:
            return file.read(_PICKLE_BYTES)

    @property
    def is_safetensors(self) -> bool:
        """Ask this first: the length that such a file starts with can look like any signature."""
        return self.head[4:9] == b"\0\0\0\0{"


@dataclass(frozen=True)
class Loader:
    """One kind of model file, as a row of `tables.LOADERS` names it.

    Every loader is asked about every file, so its module must import no slow library. The
    functions that need one are named as `module:name`.
    """

    description: str  # for messages: "an ONNX model"
    recognises: Callable[[ModelFile], bool]
    load: str  # takes the `ModelConfig` and the device that it will run on; returns a `LoadedModel`
    # Takes the `ModelConfig`, and returns the `TrainedInput` that the input volume is brought to.
    trained_input: str | None = None
    trained_diameter: str | None = None  # the same, for the pixels across the cells in training
    keys: tuple[str, ...] = ()  # of the `model` section, which no other kind takes
    is_state_dict: bool = False  # whether it may also be `model.weights`
    # For what no loader recognises: the rest of a sentence about the path, if it is a near miss.
    advice: Callable[[ModelFile], str | None] = lambda _: None


def all_loaders() -> list[Loader]:
    return [tables.load(name) for name in tables.LOADERS.values()]


def identify(location: str, key: str) -> Loader:
    """Return the loader of a file or folder. `key` is its config key, for messages."""
    if is_url(location):
        raise ModelError(f"{key}: {location} is a URL. Download it, and give the file's path.")
    file = ModelFile(path := Path(location))
    try:
        problem = _why_no_model(file)
        if not problem and (found := next((k for k in all_loaders() if k.recognises(file)), None)):
            return found
        raise ModelError(f"{key}: {path} {problem or _why_unknown(file)}")
    except FileNotFoundError:
        raise ModelError(f"{key}: there is no file {path}. Correct the path.") from None
    except zipfile.BadZipFile as error:
        raise ModelError(
            f"{key}: {path} is truncated or damaged. If training is still writing it, wait; "
            "otherwise copy it again."
        ) from error
    except OSError as error:
        raise ModelError(
            f"{key}: {path} can't be read ({describe(error)}). Check the path and its permissions."
        ) from error


def _why_no_model(file: ModelFile) -> str | None:
    """Find what can't be a model, whatever its suffix says."""
    if file.path.is_dir() or file.is_safetensors:
        return None
    if not file.head:
        return "is empty. Save or copy it again."
    return next((why for start, why in _NOT_MODELS.items() if file.head.startswith(start)), None)


def _why_unknown(file: ModelFile) -> str:
    loaders = all_loaders()
    if advice := next(filter(None, (loader.advice(file) for loader in loaders)), None):
        return advice
    if "saved_model.pb" in file.children:
        return "is a TensorFlow SavedModel folder. Convert it to ONNX, with tf2onnx."
    if file.path.is_dir():
        return f"is a folder. Name one file in it. It holds: {first_few(file.children) or 'none'}."
    known = f"The known kinds are {', '.join(loader.description for loader in loaders)}."
    if file.head.startswith(b"PK"):
        return (
            f"is a zip archive of {first_few(sorted(file.zipped)) or 'nothing'}, not a model. "
            f"Unpack it, and name the model's file.\n{known}"
        )
    return f"is not in a known model format.\n{known}"


def first_few(names: list[str], count: int = 6) -> str:
    """Join the first few names, for a message."""
    rest = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + rest
