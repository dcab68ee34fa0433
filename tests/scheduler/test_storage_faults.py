"""A disk that fills up, or an output that can't be written."""

import itertools
import shutil
import subprocess

import pytest

from tests.jobs import noise
from tests.outputs.shades import assert_close, shades, use
from tests.scheduler.privileges import require_root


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
def test_a_full_disk_stops_the_run_until_it_is_fixed(job, small_disk, options):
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


def test_a_run_resumes_whichever_write_met_the_full_disk(job, small_disk):
    use(job, path=str(small_disk / "out.zarr/image"), layout="ome", levels=2, dtype="uint8")
    job.set_raw(noise((4, 8, 16)))
    job.settings["blocks"]["shape"] = [4, 8, 8]
    for pages in itertools.count(1):
        shutil.rmtree(small_disk / "out.zarr", ignore_errors=True)
        remount(small_disk, f"size={4 * pages}k")
        reply = job.cli("run", "--serial")
        assert reply.code == 0 or "No space left" in reply.err
        remount(small_disk, "size=1m")
        assert_close(job.run()[0].array[:], 255 * shades(job.raw), 0.51)
        assert job.cli("verify", "--all", "--sample", 0).code == 0
        if reply.code == 0:
            break
    assert pages > 10
