"""A disk that fills up, or an output that can't be written."""

import subprocess

import pytest

from tests.jobs import noise
from tests.runs.privileges import require_root


@pytest.fixture
def small_disk(tmp_path):
    require_root("mount")
    folder = tmp_path / "disk"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def remount(folder, option):
    subprocess.run(["mount", "-o", f"remount,{option}", folder], check=True)


@pytest.mark.parametrize("options", [[], ["--serial"]])
def test_a_full_disk_stops_the_run_until_it_is_mended(job, small_disk, options):
    job.set_raw(noise((12, 64, 96)))
    job.output = small_disk / "out.zarr/affs"
    job.settings["output"]["path"] = str(job.output)
    reply = job.cli("run", *options)
    assert reply.code == 1
    assert "No space left" in reply.err and "Free some space" in reply.err
    assert 0 < job.status()["done"] < 48

    remount(small_disk, "ro")
    reply = job.cli("run", *options)
    assert (reply.code, "Read-only file system" in reply.err) == (2, True)

    remount(small_disk, "rw,size=10m")
    assert job.run().computed < 48
    job.assert_exact()
