"""N5 datasets, with their axes reversed into numpy's order."""

from blockpredict.formats.common.chunk_files import ChunkFiles, checked
from blockpredict.formats.common.codec_settings import n5_compression
from blockpredict.volumes.folders import InputFolder
from blockpredict.volumes.stored import Attributes, StoredArray, from_tensorstore

_FORMAT_KEYS = ("dimensions", "blockSize", "dataType")


def open_folder(folder: InputFolder) -> StoredArray | None:
    attributes = _attributes(folder)
    if "dimensions" not in attributes or "dataType" not in attributes:
        return None
    # tensorstore would also parse `axes`, `units` and `resolution`, and refuse some conventions.
    metadata = {key: attributes[key] for key in _FORMAT_KEYS if key in attributes}
    metadata["compression"] = n5_compression(
        attributes.get("compression") or {"type": attributes.get("compressionType", "raw")}
    )
    ancestors = folder.ancestors(_attributes)
    stored = from_tensorstore(
        folder.open("n5", metadata=metadata, assume_metadata=True).T,
        "n5",
        attributes=attributes,
        signature=lambda: folder.signature("attributes.json"),
        ancestors=ancestors,
        levels=lambda: folder.levels(ancestors),
    )
    sides = attributes["blockSize"][::-1]
    files = ChunkFiles(folder, stored.shape, sides, lambda cell: "/".join(map(str, cell[::-1])))
    return checked(files.listed(stored, ["attributes.json"], step=-1), files)


def _attributes(folder: InputFolder) -> Attributes:
    return folder.read_json("attributes.json") or {}
