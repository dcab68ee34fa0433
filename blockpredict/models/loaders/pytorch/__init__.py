"""Loading torch models: factories with checkpoints, exported programs and TorchScript."""

from blockpredict.models.loaders.model_file import Loader

SAFETENSORS = Loader(
    "a safetensors file of weights",
    lambda file: file.is_safetensors,
    f"{__name__}.pickled:refuse_weights",
    is_state_dict=True,
)
EXPORTED = Loader(
    "a .pt2 program from torch.export",
    lambda file: bool(file.zipped & {"archive_format", "serialized_exported_program.json"}),
    f"{__name__}.exported:load",
)
TORCHSCRIPT = Loader(
    "a TorchScript model",
    lambda file: "constants.pkl" in file.zipped,
    f"{__name__}.torchscript:load",
)
CHECKPOINT = Loader(
    "a torch checkpoint",
    lambda file: "data.pkl" in file.zipped or bool(file.pickle),
    f"{__name__}.pickled:load",
    is_state_dict=True,
)
