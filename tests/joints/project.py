"""A user's folder with a config, a model and volumes, seen only through commands and files."""

import contextlib
import copy
import io
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
import tifffile
import zarr

from blockpredict.cli import invoke
from blockpredict.formats.precomputed.reading import _chunk_boxes, _shard_boxes
from blockpredict.formats.precomputed.run_file import RUN_FILE
from tests.jobs import Reply, noise, write_volume

SHAPE, BLOCK = (8, 16, 24), (8, 8, 8)
VOXEL_SIZE = 4
_SOURCES = ("job.yaml", "net.py", "weights.safetensors", "in")


@dataclass(frozen=True)
class Job:
    """One step on one crop. Its paths are relative to the project's folder."""

    step: str
    crop: str
    predicts: bool
    output: str
    # A table may come and go, with the step that it measures.
    table: str | None = field(compare=False)
    sources: tuple["Job", ...] = field(compare=False)

    @property
    def earlier(self):
        return {job for source in self.sources for job in (source, *source.earlier)}

    @property
    def blocks(self):
        """Where its blocks are written."""
        is_file = self.path.endswith((".tif", ".csv", ".nii.gz", ".mrc"))
        return self.path + ".blockpredict" if is_file else self.path

    @property
    def path(self):
        return self.output.removeprefix("precomputed://")

    @property
    def meshes(self):
        """Where they are, if it is the last step and has any."""
        return f"{self.path}/mesh" if "://" in self.output else f"out/{self.crop}-meshes"

    def __repr__(self):
        return f"{self.step} of {self.crop}"


class Project:
    """Features change the attributes, and `create` then writes the folder."""

    def __init__(self, folder):
        self.folder = folder
        self.top = {"input": {"path": "in/{crop}.zarr"}, "blocks": {"shape": BLOCK}}
        self.top["workers"] = {"device": "cpu"}
        self.steps, self.reads = {}, {}
        self.crops, self.channels, self.times = ["a"], 1, 1
        self.volumes = {}  # the voxels of each file in `in`, as t, c, z, y, x

    @property
    def last(self):
        return list(self.steps.values())[-1]

    @property
    def has_many_jobs(self):
        return len(self.steps) > 1 or "for_each" in self.top

    @property
    def is_calibrated(self):
        """Whether an edit anywhere, of the mask too, may change every block."""
        return any("statistics" in step.get("model", {}) for step in self.steps.values())

    @property
    def jobs(self):
        jobs = {}
        for crop in self.crops:
            for name, step in self.steps.items():
                path, table = (step["output"].get(key, "") for key in ("path", "table"))
                read = [*self.reads.get(name, {}).values()]
                if isinstance(table, dict):
                    read += table["intensity"].keys() & self.steps.keys()
                    table = table["path"]
                table = path if path.endswith(".csv") else table
                paths = path.format(crop=crop), table.format(crop=crop) or None
                sources = tuple(jobs[source, crop] for source in read)
                jobs[name, crop] = Job(name, crop, "model" in step, *paths, sources)
        return list(jobs.values())

    def create(self):
        (self.folder / "in").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("exact_net.py"), self.folder / "net.py")
        self.write_weights(seed=0)
        for crop in self.crops:
            self.write_crop(crop)
        if "mask" in self.top:
            mask = np.ones((1, 1, *SHAPE), np.uint8)
            mask[..., 6:, 13:] = 0  # all of one block, and parts of others
            self.write_volume(self.top["mask"], mask)
        self.write_config()

    def write_config(self):
        top, steps = copy.deepcopy((self.top, self.steps))
        for name, step in steps.items():
            if "model" in step:
                step["model"]["args"]["channels"] = self.channels
            for key, source in self.reads.get(name, {}).items():
                path = steps[source]["output"]["path"]  # of an export, a step reads the blocks
                step.setdefault(key, {})["path"] = path.replace(".tif", ".tif.blockpredict")
                step[key] |= {"time": "all"} if self.times > 1 else {}
        text = json.dumps(top | ({"steps": steps} if len(steps) > 1 else steps.popitem()[1]))
        text = text if "for_each" in top else text.replace("{crop}", self.crops[0])
        (self.folder / "job.yaml").write_text(text)

    def write_weights(self, seed):
        shape = (self.channels, self.channels, 3, 3, 3)
        weights = np.random.default_rng(seed).integers(1, 3, shape).astype(np.float32)
        weights *= np.eye(self.channels, dtype=np.float32)[..., None, None, None] * 0.75
        safetensors.numpy.save_file({"filter.weight": weights}, self.folder / "weights.safetensors")

    def write_crop(self, crop):
        values = noise((self.times, self.channels, *SHAPE), seed=ord(crop))
        self.write_volume(self.top["input"]["path"].format(crop=crop), values)

    def write_volume(self, path, values):
        """Write a volume, or edit it in place as far as its format allows."""
        before, self.volumes[path], file = self.volumes.get(path), values, self.folder / path
        if file.suffix == ".tif":
            metadata = {"axes": "TZCYX", "spacing": VOXEL_SIZE, "unit": "nm"}
            options = {"imagej": True, "resolution": [1 / VOXEL_SIZE] * 2, "metadata": metadata}
            tifffile.imwrite(file, values.swapaxes(1, 2), **options)
            return
        axes = [a for a, n in zip("tczyx", values.shape, strict=True) if n > 1]
        values = values.squeeze()
        placement = {"axes": axes, "resolution": [VOXEL_SIZE] * 3, "units": ["nm"] * 3}
        if file.parent.suffix == ".h5":
            with h5py.File(file.parent, "a") as group:
                array = group.require_dataset(file.name, values.shape, values.dtype)
                array[...] = values
                array.attrs.update(placement)
        elif before is None:
            write_volume(file, values, (*values.shape[:-3], 4, 6, 10), **placement)
        else:
            edited = np.nonzero(values != before.squeeze())
            zarr.open_array(file).vindex[edited] = values[edited]

    def arguments(self, command, *options):
        return [command, str(self.folder / "job.yaml"), *options]

    def command(self, *words):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = invoke(self.arguments(*words))
        return Reply(code, out.getvalue(), err.getvalue())

    def status(self):
        """The fields of `status --json` for each job."""
        reply = self.command("status", "--json")
        assert reply.code == 0, reply.text
        found = json.loads(reply.out)
        if not self.has_many_jobs:
            return {self.jobs[0]: found}
        return {
            job: next(each for each in found["jobs"] if self.is_chosen(job, each["values"]))
            for job in self.jobs
        }

    @staticmethod
    def is_chosen(job, values):
        return all(getattr(job, name) == value for name, value in values.items())

    def source_files(self):
        """The files that the user wrote."""
        return [file for name in _SOURCES for file in files_under(self.folder / name)]

    def copy_of_sources(self, folder):
        """The same project in another folder, with nothing run."""
        for file in self.source_files():
            target = folder / file.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        twin = copy.copy(self)
        twin.folder = folder
        return twin

    def results(self, job):
        """All that a reader gets from a job's outputs, less the record of the run."""
        path = self.folder / job.path
        found = {"table": (self.folder / job.table).read_bytes()} if job.table else {}
        if self.steps[job.step]["output"].get("meshes"):
            files = (self.folder / job.meshes).rglob("[0i]*")
            found |= {f"meshes {file.parent.name}/{file.name}": file.read_bytes() for file in files}
        if graph := self.steps[job.step]["output"].get("graph"):
            found["graph"] = (self.folder / graph.format(crop=job.crop)).read_text()
        if fragments := self.steps[job.step]["output"].get("fragments"):
            found["fragments"] = zarr.open_array(self.folder / fragments.format(crop=job.crop))[:]
        if job.path == job.table:
            return found
        if path.suffix == ".tif":
            with tifffile.TiffFile(path) as tiff:
                return found | {"voxels": [level.asarray() for level in tiff.series[0].levels]}
        if path.is_file():
            return found | {"bytes": path.read_bytes()}
        if job.output.startswith("precomputed://"):
            info = json.loads((path / "info").read_text())
            chunks = (file for scale in info["scales"] for file in chunk_files(path / scale["key"]))
            found |= {str(file.relative_to(path)): file.read_bytes() for file in chunks}
            if not self.steps[job.step]["output"].get("meshes"):  # named until the next `run`
                info = {k: v for k, v in info.items() if k not in ("mesh", "segment_properties")}
            return found | {"info": info}
        for level in sorted(path.glob("s[0-9]")) or [path]:
            array = zarr.open_array(level, mode="r")
            found[level.name] = array[...], array.attrs["offset"], array.attrs["resolution"]
        return found

    def has_only_export(self, job):
        return (self.folder / job.path).exists() and not (self.folder / job.blocks).exists()

    def chunks(self, job):
        """The file of each block that a job has stored, with its box in the input's voxels."""
        path = self.folder / job.blocks
        is_precomputed = job.output.startswith("precomputed://")
        path = path / "s0" if is_precomputed or any(path.glob("s[0-9]")) else path
        files = chunk_files(path)
        if not files:
            return {}
        if is_precomputed:
            scale = json.loads((path.parent / RUN_FILE).read_text())["info"]["scales"][0]
            boxes_in = _shard_boxes if "sharding" in scale else _chunk_boxes
            boxes = (boxes_in(scale, file.name)[0][1:] for file in files)
            begins = (np.add(scale["voxel_offset"][::-1], [s.start for s in b]) for b in boxes)
        else:
            corner = np.array(zarr.open_array(path, mode="r").attrs["offset"][-3:]) / VOXEL_SIZE
            begins = (corner + np.array(file.parts[-3:], int) * BLOCK for file in files)
        names = (file.relative_to(self.folder) for file in files)
        return {name: (begin, begin + BLOCK) for name, begin in zip(names, begins, strict=True)}


def files_under(path):
    return [path] if path.is_file() else sorted(f for f in path.rglob("*") if f.is_file())


def chunk_files(path):
    """The files that hold the voxels of a zarr or precomputed output, at every level."""
    return [
        file
        for file in files_under(path)
        if (file.suffix == ".shard" or not file.name.strip("0123456789-_"))
        and ".blockpredict" not in file.relative_to(path).parts
    ]


def signature(file):
    """It differs once a file was written again, even with the same bytes."""
    with contextlib.suppress(FileNotFoundError):
        found = file.stat()
        return found.st_ino, found.st_mtime_ns, found.st_size
    return None
