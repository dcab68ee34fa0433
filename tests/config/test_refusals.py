"""Whatever is wrong with a job: exit 2, a message that names it, and nothing written."""

import errno
import os

import pytest

from tests.jobs import files_in, noise, write_volume

ROI = "roi={{offset: {}, shape: {}, units: {}}}"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["outptu=a"], "Did you mean `output`?"),
        (["input=raw.zarr/rwa"], "holds: raw"),
        (["input=raw.zarr"], "is a group"),
        (["mask=absent.zarr"], "does not exist"),
        (["model.factory=absent.py:Net"], "absent.py"),
        (["model.weights=absent.pt"], "absent.pt"),
        (["model.weights=job.yaml"], "job.yaml"),
        (["model.args.inputs=3"], "channel"),
        (["output=job.yaml/affs"], "not a folder that you can write to"),
        (["output=dangling/affs"], "not a folder that you can write to"),
        (["output=out.n5/affs"], "zarr, not N5"),
        (["output=https://127.0.0.1/out.zarr"], "only to a folder, s3:// or gs://"),
        (["output=s3://bucket/out.zarr"], "run_dir"),
        (["output=[out.zarr/a, out.zarr/a/]"], "overlaps"),
        (["output=[out.zarr/a, out.zarr/a/b]"], "overlaps"),
        (
            ["output=[{path: o.zarr/a, shard: true}, {path: o.zarr/b, zarr_format: 2}]"],
            "one format",
        ),
        (["output.channels=[2]"], "from 0 to 1"),
        (["output.channels=[1]", "output.argmax=true"], "one channel"),
        (["output.select=1"], "select"),
        (["output.range=[-1, 1]"], "uint8"),
        (["output.levels=2"], "layout: ome"),
        (["output.levels=20", "output.layout=ome"], "at most 8"),
        (["output.chunks=[8, 8]"], "3D"),
        (["output.chunks=[4096, 4096, 4096]"], "over 2 GB"),
        (["blocks.shape=[8, 8]"], "3D"),
        (["run_dir=."], "holds other files"),
        (["run_dir=raw.zarr/raw/run"], "inside the input"),
        (["run_dir=job.yaml"], "not a folder that you can write to"),
        ([ROI.format([0, 0, 0], [13, 30, 40], "voxels")], "shape [12, 30, 40]"),
        ([ROI.format([0, 0, 0], [12, 30, 40], "world")], "offset [80, 8, 12]"),
        ([ROI.format([80, 9, 12], [40, 4, 4], "world")], "offset [80, 8, 12], shape [40, 8, 4]"),
        ([ROI.format([0, 0], [4, 4], "voxels")], "needs 3 numbers"),
        (["mask=mask.zarr", ROI.format([6, 0, 0], [6, 30, 40], "voxels")], "mask is 0 or absent"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_bad_job_is_refused_and_nothing_is_written(job, overrides, words):
    write_volume(
        job.folder / "mask.zarr", noise((2, 2, 2)) % 2, resolution=[8] * 3, offset=[80, 8, 12]
    )
    (job.folder / "dangling").symlink_to("unmounted")
    assert job.config
    before = files_in(job.folder)
    reply = job.cli("run", "--serial", *(part for o in overrides for part in ("--set", o)))
    assert reply.code == 2
    assert words in reply.err
    assert "Traceback" not in reply.text
    assert files_in(job.folder) == before


@pytest.mark.parametrize(
    ("command", "key"),
    [("run", "input"), ("run", "output"), ("run", "run_dir"), ("status", "output")],
)
def test_a_path_in_a_closed_folder_is_refused(job, monkeypatch, command, key):
    def closed(call):
        """Real permissions don't bind root, as whom tests may run."""

        def guarded(path, *arguments, **options):
            if str(path).startswith(f"{job.folder}/closed/"):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return call(path, *arguments, **options)

        return guarded

    for name in ("stat", "lstat"):
        monkeypatch.setattr(os, name, closed(getattr(os, name)))
    serial = ["--serial"] * (command == "run")
    reply = job.cli(command, *serial, "--set", f"{key}=closed/data.zarr")
    assert (reply.code, "Permission denied" in reply.err) == (2, True)


def test_plan_writes_nothing(job):
    assert job.config
    before = files_in(job.folder)
    assert job.cli("plan").code == 0
    assert files_in(job.folder) == before
