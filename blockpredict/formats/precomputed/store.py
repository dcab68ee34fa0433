"""A precomputed volume that workers write directly. It has an `info` only while it is complete."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from blockpredict.config import is_url
from blockpredict.formats.precomputed import info
from blockpredict.formats.precomputed.run_file import RUN_FILE, RUN_KEY, includes
from blockpredict.formats.precomputed.scale import Scale
from blockpredict.geometry.units import exact
from blockpredict.outputs.existing import LEVEL_NAME, Existing, is_empty, names_in, unreadable
from blockpredict.outputs.metadata import placement
from blockpredict.outputs.provenance import ATTRIBUTE, provenance
from blockpredict.outputs.store import Store
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import DamagedMetadataError


class PrecomputedStore(Store):
    """Keeps in the run file all that `info` is made from.

    That is our own `info`, the keys of `folders` that are `named`, and those that others `added`.
    The `placement` of each scale has what the format lacks, such as the unit and the direction.
    """

    level_type, has_doubling_shards, needs_blank_files = Scale, True, True

    def check(self, plan: Plan, output: OutputPlan) -> None:
        info.check(plan, output)

    def notes(self, plan: Plan, output: OutputPlan) -> Iterator[str]:
        return info.notes(plan, output)

    @staticmethod
    def corner(plan: Plan) -> list[float]:
        rows = zip(info.voxel_offset(plan, 0), plan.voxel_size, strict=True)
        return [float(round(voxels) * exact(size)) for voxels, size in rows]

    def inspect(self, run_folder: Path) -> Existing:
        if record := self.record():
            return Existing("image", {"attributes": {ATTRIBUTE: record}})
        return Existing("nothing" if is_empty(self.path, run_folder) else "other")

    def record(self) -> dict[str, Any]:
        run = self._read(RUN_FILE)
        record: dict[str, Any] = run.get(ATTRIBUTE, {})
        if record.get("complete") and not includes(self._read("info"), run["info"]):
            return record | {"complete": False}
        return record

    def write_record(self, output: OutputPlan, record: dict[str, Any]) -> None:
        if not (run := self._read(RUN_FILE)):
            raise FileNotFoundError(f"{self.path} is gone")
        found, own, added = self._read("info"), run["info"], run.get("added", {})
        is_published = includes(found, own)
        if is_published:
            added = {k: v for k, v in found.items() if k not in (*own, *run["named"])}
        if record["complete"]:
            scales = {"scales": found["scales"]} if is_published else {}  # with those of others
            named = {key: run["folders"][key] for key in run["named"]}
            if (wanted := own | scales | added | named) != found:
                self.folder.write_json("info", wanted)
        self._update(run, {ATTRIBUTE: record, "added": added})
        if not record["complete"]:
            self.folder.delete("info")

    def name_folders(self, folders: Mapping[str, str]) -> None:
        if not (run := self._read(RUN_FILE)):
            return
        found, dropped = self._read("info"), run["named"] - folders.keys()
        if dropped & found.keys():
            self.folder.write_json("info", {k: v for k, v in found.items() if k not in dropped})
        self._update(run, {"folders": run["folders"] | dict(folders), "named": list(folders)})

    def edited_file(self) -> str | None:
        own = self._read(RUN_FILE).get("info")
        is_edited = own and self.folder.read("info") is not None
        return "info" if is_edited and not includes(self._read("info"), own) else None

    def create(self, plan: Plan, output: OutputPlan) -> None:
        run = {
            ATTRIBUTE: provenance(plan, output),
            "info": info.info_of(plan, output) | {RUN_KEY: RUN_FILE},
            "placement": [placement(plan, output, level) for level in range(output.levels)],
            "folders": {},
            "named": [],
        }
        self.folder.write_json(RUN_FILE, run)

    def clear(self) -> None:
        """The run file stays, so that what others have put in the folder is no obstacle."""
        if not (run := self._read(RUN_FILE)):
            return
        self.folder.delete("info")
        self._update(run, {ATTRIBUTE: {"run_id": None, "complete": False}})
        for name in names_in(self.path):
            if LEVEL_NAME.fullmatch(name) or name in run["folders"].values():
                self.folder.delete(name)

    def _update(self, run: dict[str, Any], fields: dict[str, Any]) -> None:
        if run | fields != run:
            self.folder.write_json(RUN_FILE, run | fields)

    def _read(self, name: str) -> dict[str, Any]:
        """Return {} for a file that is absent or damaged."""
        try:
            is_folder = is_url(self.path) or Path(self.path).is_dir()
            return (self.folder.read_json(name) if is_folder else None) or {}
        except DamagedMetadataError:
            return {}
        except (ValueError, OSError) as error:
            raise unreadable(self.path, error) from error
