"""Loading a results folder of nnU-Net v2, without nnunetv2."""

import os
from pathlib import Path

from blockpredict.models.loaders.model_file import Loader, ModelFile


def _is_results_folder(path: Path) -> bool:
    # Not `Path.is_file`, which raises for a folder that may not be entered.
    return os.path.isfile(path / "plans.json")  # noqa: PTH113


def _advice(file: ModelFile) -> str | None:
    is_fold = file.path.is_dir() and file.path.name.startswith("fold_")
    near = [file.path.parent] if is_fold else [file.path / name for name in file.children]
    if results := [str(each) for each in near if _is_results_folder(each)]:
        return (
            f"is not itself {LOADER.description}. Give {' or '.join(results[:4])}, and choose its "
            "folds with model.folds."
        )
    if "plans.pkl" in file.children:
        return "is from nnU-Net v1. Only folders of v2 are supported."
    return None


LOADER = Loader(
    "an nnU-Net results folder",
    lambda file: _is_results_folder(file.path),
    f"{__name__}.model:load",
    trained_input=f"{__name__}.folder:trained_input",
    keys=("folds", "trainer"),
    advice=_advice,
)
