"""The errors that a user is meant to read. Each says what is wrong and what to change."""

import importlib.util
import json
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self
from urllib.parse import unquote, urlsplit


class BlockpredictError(Exception):
    """The base of every error that blockpredict raises on purpose."""

    exit_code = 1


class RefusedError(BlockpredictError):
    """The job was refused before anything was written."""

    exit_code = 2
    choices: Mapping[str, Sequence[Any]] = {}

    def offering(self, key: str, values: Sequence[Any]) -> Self:
        """Add the values of a key that would lift the refusal, for `init` to choose from."""
        self.choices = {key: values}
        return self


class ConfigError(RefusedError):
    """A config key is unknown, missing or has a value that can't work."""


class VolumeError(RefusedError):
    """An input or mask can't be opened, or its metadata is unclear."""

    def about(self, name: str) -> "VolumeError":
        """Return the error with the volume's name in front."""
        return VolumeError(f"{name} {self}")


class UnfinishedInputError(VolumeError):
    """An input is the output of a run that is not complete."""

    def about(self, name: str) -> VolumeError:
        return UnfinishedInputError(f"{name} {self}")


class UnclearError(VolumeError):
    """A volume can be read in several ways, and one of its config's keys says which."""

    def __init__(self, problem: str, setting: str, advice: str) -> None:
        super().__init__(problem, setting, advice)

    def message(self, key: str) -> str:
        """Return the text for the volume with this key, such as `mask`."""
        problem, setting, advice = self.args
        return f"{problem}, or set {key}.{setting} {advice}."


class ModelError(RefusedError):
    """The model can't be loaded, or its geometry can't be found."""


class OutputError(RefusedError):
    """Writing to the output's path would lose or mix data."""


class ResumeError(RefusedError):
    """The stored run was made with other settings, another model or another input."""


class BusyError(RefusedError):
    """Another scheduler holds the output."""


class MissingExtraError(RefusedError):
    """An optional dependency is not installed."""


class IncompleteError(BlockpredictError):
    """The run ended with blocks left to do. The same call resumes it."""


class StopRunError(IncompleteError):
    """A fault that no retry can fix, such as a full disk or a changed model."""


class LauncherError(BlockpredictError):
    """A cluster command failed or timed out."""


class PlacementError(BlockpredictError):
    """A conversion would move or rescale an array."""


def describe(error: BaseException) -> str:
    """Summarise an error in a few lines, for a message that has no traceback."""
    text = str(error).strip()
    if isinstance(error, BlockpredictError):
        return text
    # TorchScript puts a traceback in the message, and the cause at its end.
    if "TorchScript" in text:
        causes = list(re.finditer(r"^[\w.]*(Error|Exception): ", text, re.MULTILINE))
        text = text[causes[-1].start() :] if causes else text.splitlines()[-1]
    # tensorstore appends its source locations and the whole spec.
    text = text.split(" [source locations=")[0].split(" [tensorstore_spec=")[0]
    return f"{type(error).__name__}: {text[:600]}".removesuffix(": ")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, str(error)) from error


def require_extra(module: str, extra: str) -> None:
    """Refuse unless an optional dependency is installed, without the time to import it."""
    if importlib.util.find_spec(module) is None:
        raise missing_extra(extra, f"No module named {module!r}")


def missing_extra(extra: str, cause: str) -> MissingExtraError:
    """Build the error, with a command that installs from where blockpredict itself came."""
    from importlib.metadata import distribution  # slow to import

    ours = distribution("blockpredict")
    origin = json.loads(ours.read_text("direct_url.json") or "{}")
    url, name = origin.get("url", "file:"), f"blockpredict[{extra}]"
    path = unquote(urlsplit(url).path)
    if vcs := origin.get("vcs_info"):
        target = [f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    elif not url.startswith("file:"):
        target = [f"{name} @ {url}"]
    elif path and Path(path).exists():
        target = ["-e"] * origin.get("dir_info", {}).get("editable", False) + [f"{path}[{extra}]"]
    else:
        target = [f"{name}=={ours.version}"]  # which the installed copy satisfies
    installer = [sys.executable, "-m", "pip", "install"]
    if (ours.read_text("INSTALLER") or "").strip() == "uv":  # its environments have no pip
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return MissingExtraError(
        f"This needs the `{extra}` extra ({cause}). To install it, run:\n"
        f"  {shlex.join(installer + target)}"
    )
