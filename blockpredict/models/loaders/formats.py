"""Identifies a model file by its content, since trainers use the suffix `.pt` for every kind."""

import enum
import zipfile
from pathlib import Path, PurePosixPath

from blockpredict.config import is_url
from blockpredict.errors import ModelError, describe
from blockpredict.models.trained_input import is_results_folder

DESCRIPTION_NAMES = ("bioimageio.yaml", "rdf.yaml")

_KNOWN_KINDS = (
    "`model.file` takes a .pt2, TorchScript, ONNX, a bioimage.io package or an nnU-Net folder; "
    "`model.weights` takes what torch.save or safetensors wrote."
)
_NOT_MODELS = {
    b"version https://git-lfs": "is a git-lfs pointer, not the file. Fetch it with `git lfs pull`.",
    b"\x89HDF": "is an HDF5 file, as Keras saves. Convert the model to ONNX, with tf2onnx.",
    b"<": "is a web page, as a failed download leaves. Download the file again.",
}


class Format(enum.Enum):
    """A kind of model or weights file. The value describes it in messages."""

    CHECKPOINT = "a torch checkpoint"
    SAFETENSORS = "a safetensors file of weights"
    EXPORTED = "a .pt2 program from torch.export"
    TORCHSCRIPT = "a TorchScript model"
    ONNX = "an ONNX model"
    BIOIMAGEIO = "a bioimage.io package"
    NNUNET = "an nnU-Net results folder"


def identify(location: str, key: str) -> Format:
    """Return the format of a file or folder. `key` is its config key, for messages."""
    if is_url(location):
        raise ModelError(f"{key}: {location} is a URL. Download it, and give the file's path.")
    path = Path(location)
    try:
        return _identify_folder(path, key) if path.is_dir() else _identify_file(path, key)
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


def is_description(name: str) -> bool:
    return name in DESCRIPTION_NAMES or name.endswith(".bioimageio.yaml")


def _identify_folder(path: Path, key: str) -> Format:
    names = sorted(child.name for child in path.iterdir())
    if any(map(is_description, names)):
        return Format.BIOIMAGEIO
    if is_results_folder(path):
        return Format.NNUNET
    near = [path.parent] if path.name.startswith("fold_") else [path / name for name in names]
    if results := [str(each) for each in near if is_results_folder(each)]:
        raise ModelError(
            f"{key}: {path} is not itself {Format.NNUNET.value}. Give {' or '.join(results[:4])}, "
            "and choose its folds with model.folds."
        )
    if "plans.pkl" in names:
        raise ModelError(f"{key}: {path} is from nnU-Net v1. Only folders of v2 are supported.")
    if "saved_model.pb" in names:
        raise ModelError(
            f"{key}: {path} is a TensorFlow SavedModel folder. Convert it to ONNX, with tf2onnx."
        )
    raise ModelError(
        f"{key}: {path} is a folder. Name one file in it. It holds: {first_few(names) or 'none'}."
    )


def _identify_file(path: Path, key: str) -> Format:
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise ModelError(f"{key}: {path} is empty. Save or copy it again.")
    # First, since the length that such a file starts with can look like any other signature.
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    for signature, message in _NOT_MODELS.items():
        if head.startswith(signature):
            raise ModelError(f"{key}: {path} {message}")
    if head.startswith(b"PK"):
        return _identify_zip(path, key)
    if head.startswith(b"\x80"):  # a pickle, as torch wrote before 1.6
        return Format.CHECKPOINT
    if head.startswith(b"\x08") or path.suffix == ".onnx":  # protobuf's field 1, the IR version
        return Format.ONNX
    if path.suffix in (".yaml", ".yml"):
        return Format.BIOIMAGEIO
    raise ModelError(f"{key}: {path} is not in a known model format.\n{_KNOWN_KINDS}")


def _identify_zip(path: Path, key: str) -> Format:
    with zipfile.ZipFile(path) as archive:
        members = [PurePosixPath(name) for name in archive.namelist()]
    names = {member.name for member in members if len(member.parts) <= 2}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return Format.EXPORTED
    if "constants.pkl" in names:
        return Format.TORCHSCRIPT
    if "data.pkl" in names:
        return Format.CHECKPOINT
    if any(map(is_description, names)):
        return Format.BIOIMAGEIO
    raise ModelError(
        f"{key}: {path} is a zip archive of {first_few(sorted(names)) or 'nothing'}, not a model. "
        f"Unpack it, and name the model's file.\n{_KNOWN_KINDS}"
    )


def first_few(names: list[str], count: int = 6) -> str:
    """Join the first few names, for a message."""
    rest = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + rest
