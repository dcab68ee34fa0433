"""The tables of tasks, formats, model loaders, segmentation methods and launchers.

A row names its code as `module:name`. That is imported when it is first needed, so a command pays
only for what its job uses, and nothing else imports one row's code.
"""

import pkgutil
from typing import Any

# By the config's section that asks for it.
TASKS = {
    "model": "blockpredict.tasks.predict.task:Predict",
    "segment": "blockpredict.tasks.segment.task:Segment",
}

# By `workers.launcher`. Each is a subclass of `launchers.base.Launcher`.
LAUNCHERS = {
    "local": "blockpredict.launchers.local:LocalLauncher",
    "slurm": "blockpredict.launchers.slurm:SlurmLauncher",
    "lsf": "blockpredict.launchers.lsf:LsfLauncher",
}


def load(name: str) -> Any:
    """Import what a row names."""
    return pkgutil.resolve_name(name)
