"""Loading bioimage.io packages."""

from blockpredict.models.loaders.model_file import Loader, ModelFile


def is_description(name: str) -> bool:
    return name in ("bioimageio.yaml", "rdf.yaml") or name.endswith(".bioimageio.yaml")


def _recognises(file: ModelFile) -> bool:
    is_yaml = file.path.suffix in (".yaml", ".yml") and file.path.is_file()
    return is_yaml or any(map(is_description, [*file.children, *file.zipped]))


LOADER = Loader("a bioimage.io package", _recognises, f"{__name__}.model:load")
