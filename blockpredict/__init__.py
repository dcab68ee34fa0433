"""Apply a torch model to a volume too large for memory: exact, resumable and fast.

- Nothing is printed without `progress=True`.
- The functions work in a notebook, inside a running asyncio loop, and off the main thread.
- Your module, the random generators, the environment and logging are left as they were.
- While the model runs in your process, torch's TF32 and cuDNN benchmark flags follow `precision`.
  They are restored afterwards, but another thread that uses torch meanwhile sees them.
- On the main thread, `run` defers Ctrl-C until its workers have ended, and then passes it to your
  own handler.
"""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from blockpredict.errors import (
    BlockpredictError,
    BusyError,
    ConfigError,
    IncompleteError,
    LauncherError,
    MissingExtraError,
    ModelError,
    OutputError,
    PlacementError,
    RefusedError,
    ResumeError,
    VolumeError,
)

if TYPE_CHECKING:
    from blockpredict.api import plan, predict, run, score
    from blockpredict.config import Config
    from blockpredict.scheduler.results import JobResult, Output, Result
    from blockpredict.tools.score import JobScore, Score
    from blockpredict.tools.summary import JobSummary, PlanSummary

__all__ = [
    "BlockpredictError",
    "BusyError",
    "Config",
    "ConfigError",
    "IncompleteError",
    "JobResult",
    "JobScore",
    "JobSummary",
    "LauncherError",
    "MissingExtraError",
    "ModelError",
    "Output",
    "OutputError",
    "PlacementError",
    "PlanSummary",
    "RefusedError",
    "Result",
    "ResumeError",
    "Score",
    "VolumeError",
    "plan",
    "predict",
    "run",
    "score",
]

# Imported on first use, so that `blockpredict --help` answers at once.
_HOMES = {
    "plan": "api",
    "predict": "api",
    "run": "api",
    "score": "api",
    "Config": "config",
    "Score": "tools.score",
    "JobScore": "tools.score",
    "PlanSummary": "tools.summary",
    "JobSummary": "tools.summary",
    "JobResult": "scheduler.results",
    "Output": "scheduler.results",
    "Result": "scheduler.results",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with warnings.catch_warnings():  # the YAML library adds filters when it is imported
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
