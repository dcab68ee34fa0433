"""Loading ONNX files, which onnxruntime runs."""

from blockpredict.models.loaders.model_file import Loader, ModelFile


def _recognises(file: ModelFile) -> bool:
    # The first byte is that of protobuf's field 1, the IR version.
    return file.head.startswith(b"\x08") or (file.path.suffix == ".onnx" and file.path.is_file())


LOADER = Loader("an ONNX model", _recognises, f"{__name__}.model:load")
