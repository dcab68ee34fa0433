"""Importing the net's class from the package cellpose, and nothing else of it."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from blockpredict.errors import missing_extra

_ALIAS = "_blockpredict_cellpose"
_UNUSED_SIBLINGS = ("transforms", "io", "dynamics", "utils")


def net_class() -> Any:
    """Return Cellpose 3's `CPnet`.

    Before 3.1, its module imports siblings that it never uses, and that compile for seconds. So it
    is imported under another package's name, in which those are blank.
    """
    found = importlib.util.find_spec("cellpose")
    folders = list(found.submodule_search_locations or ()) if found else []
    if not any(Path(folder, "resnet_torch.py").is_file() for folder in folders):
        cause = "cellpose 4 has dropped this net" if folders else "No module named 'cellpose'"
        raise missing_extra("cellpose", cause)
    package = sys.modules.setdefault(_ALIAS, ModuleType(_ALIAS))
    vars(package).update(dict.fromkeys(_UNUSED_SIBLINGS), __path__=folders)
    return importlib.import_module(f"{_ALIAS}.resnet_torch").CPnet
