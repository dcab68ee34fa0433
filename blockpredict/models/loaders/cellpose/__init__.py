"""Loading the weights that Cellpose saves, as a model with its own way of predicting."""

from blockpredict.models.loaders.model_file import Loader, ModelFile


def _is_cellpose(file: ModelFile) -> bool:
    """Its files have no suffix, so they are told by the names of their weights."""
    is_transformer = b"encoder.patch_embed" in file.pickle and b"diam_labels" in file.pickle
    return is_transformer or b"downsample.down.res_down_0." in file.pickle


LOADER = Loader(
    "a Cellpose model",
    _is_cellpose,
    f"{__name__}.model:load",
    trained_diameter=f"{__name__}.model:trained_diameter",
    keys=("diameter",),
    is_state_dict=True,
)
