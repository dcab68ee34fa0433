"""A folder on disk or in an object store, with the JSON and zarr metadata in it."""

import json
import shutil
from pathlib import Path
from typing import Any

import tensorstore as ts

from blockpredict.storage.kvstores import kvstore_spec, storage_context
from blockpredict.storage.locations import is_url


class DamagedMetadataError(ValueError):
    """A metadata file does not hold the JSON that it should."""

    def __init__(self, file: str, cause: object) -> None:
        super().__init__(f"{file} is damaged ({cause})")
        self.file = file


def writing_context() -> ts.Context:
    # Blocks own their files, and a frozen writer's lock would hold up its replacement.
    return storage_context(file_io_locking={"mode": "none"})


class Folder:
    """A folder on disk, or a prefix in an object store, that holds an array or group."""

    def __init__(self, location: str, context: ts.Context | None = None) -> None:
        self.location, self.context = location, context or writing_context()
        self.store = ts.KvStore.open(kvstore_spec(location), context=self.context).result()

    def open_array(self, zarr_format: int, **options: Any) -> ts.TensorStore:
        driver = "zarr" if zarr_format == 2 else "zarr3"
        spec = {"driver": driver, "kvstore": kvstore_spec(self.location), **options}
        return ts.open(spec, context=self.context).result()

    def read(self, name: str) -> bytes | None:
        if not is_url(self.location):  # many times as fast as tensorstore
            try:
                return Path(self.location, name).read_bytes()
            except FileNotFoundError:
                return None
            except OSError:
                pass  # tensorstore says what is wrong, as it does for a URL
        found = self.store.read(name).result()
        return found.value if found.state == "value" else None

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (text := self.read(name)) is None:
            return None
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise DamagedMetadataError(f"{self.location}/{name}", error) from error

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.store.write(name, json.dumps(content, indent=2)).result()

    def delete(self, name: str) -> None:
        """Delete a file or a folder in it. Hidden files, which say whose it is, go last."""
        entry = Path(self.location, name)
        if is_url(self.location):
            for first in ("/", ""):  # "/" is the character after "."
                self.store.delete_range(ts.KvStore.KeyRange(f"{name}/{first}", f"{name}0")).result()
            self.store.write(name, None).result()
            return
        for each in [*(() if entry.is_symlink() else entry.glob("[!.]*")), entry]:
            if each.is_dir() and not each.is_symlink():
                shutil.rmtree(each)
            else:
                each.unlink(missing_ok=True)

    def zarr_metadata(self) -> dict[str, Any] | None:
        """Read an array's or group's metadata, or return None if there is none.

        Format 2 metadata gets the keys `node_type` and `attributes`, as format 3 has them.
        """
        if metadata := self.read_json("zarr.json"):
            return {"zarr_format": 3, **metadata, "attributes": metadata.get("attributes") or {}}
        for name, node_type in ((".zarray", "array"), (".zgroup", "group")):
            if metadata := self.read_json(name):
                attributes = self.read_json(".zattrs") or {}
                return {
                    "zarr_format": 2,
                    **metadata,
                    "node_type": node_type,
                    "attributes": attributes,
                }
        return None

    def write_zarr_metadata(self, metadata: dict[str, Any]) -> None:
        if metadata["zarr_format"] == 3:
            self.write_json("zarr.json", metadata)
            return
        # Attributes first: an array must never be seen without the id of its run.
        if metadata["attributes"]:
            self.write_json(".zattrs", metadata["attributes"])
        rest = {k: v for k, v in metadata.items() if k not in ("node_type", "attributes")}
        self.write_json(".zarray" if metadata["node_type"] == "array" else ".zgroup", rest)

    def update_attributes(self, attributes: dict[str, Any]) -> None:
        metadata = self.zarr_metadata()
        if metadata is None:
            raise FileNotFoundError(f"{self.location} is gone")
        self.write_zarr_metadata({**metadata, "attributes": metadata["attributes"] | attributes})
