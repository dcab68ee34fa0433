"""What may change between two calls of `run`, and what may not."""

import json
import shutil

import numpy as np
import pytest
import torch
import zarr

from blockpredict.errors import OutputError, ResumeError
from tests import nets
from tests.jobs import files_in, write_volume
from tests.outputs import models
from tests.outputs.shades import assert_close, shades, unfinish, use

PLACED = {"resolution": [40, 4, 4], "offset": [80, 8, 12]}


@pytest.fixture
def stopped(job):
    """Two of its four blocks are left."""
    use(job, dtype="uint8")
    job.settings["blocks"]["shape"] = [12, 16, 32]
    job.run()
    unfinish(job, [1, 3])
    return job


def assert_whole(job, path=None):
    assert_close(job.stored(path), shades(job.raw) * 255, 0.51)


def run_with(job, *overrides):
    return job.cli("run", "--serial", *(part for o in overrides for part in ("--set", o)))


CHANGES = {
    "roi={offset: [0, 0, 0], shape: [6, 30, 40], units: voxels}": "[6, 30, 40]",
    "blocks.shape=[6, 16, 32]": "blocks.shape was [12, 16, 32], and is now [6, 16, 32]",
    "model.precision=bfloat16": "model.precision was tf32",
    "model.activation=sigmoid": "activation was none",
    "model.context=[1, 1, 1]": "model.context was not set",
    "input=copy.zarr": "input.path was",
    "input.pad=edge": "input.pad was zeros",
    "input.normalize=zscore": "input.normalize",
    "input.offset=[0, 0, 0]": "input.offset",
    "mask=copy.zarr": "mask was not set",
    "output.dtype=uint16": "output.dtype was uint8",
    "output.range=[0, 2]": "output.range",
    "output.channels=[2, 1, 0]": "output.channels",
    "output.chunks=[4, 4, 4]": "output.chunks",
    "output.compression=gzip": "output.compression",
    "output=[{path: out.zarr/affs, dtype: uint8}, more.zarr]": "the number of outputs",
}


def test_a_changed_setting_is_refused_by_name(stopped):
    write_volume(stopped.folder / "copy.zarr", stopped.raw, **PLACED, units=["nm"] * 3)
    before = files_in(stopped.folder)
    for override, words in CHANGES.items():
        reply = run_with(stopped, override)
        assert (reply.code, words in reply.err) == (2, True), (override, reply.err)
    assert files_in(stopped.folder) == before


def test_changed_weights_are_refused(job):
    job.settings |= {"blocks": {}, "model": job.settings["model"] | {"weights": "weights.pt"}}
    torch.save(nets.unet().state_dict(), job.folder / "weights.pt")
    job.run()
    torch.save(nets.unet(seed=1).state_dict(), job.folder / "weights.pt")
    with pytest.raises(ResumeError, match="weights"):
        job.run()


def test_another_class_of_the_same_file_is_refused(stopped):
    stopped.settings["model"]["factory"] = f"{models.__file__}:Inverse"
    with pytest.raises(ResumeError, match=r"model\.factory was Shades, and is now Inverse"):
        stopped.run()


def test_changed_voxels_are_refused_only_under_a_finished_block(stopped):
    zarr.open_array(stopped.input)[11, 29, 39] ^= 128
    assert stopped.cli("plan").code == 0
    zarr.open_array(stopped.input)[0, 0, 0] ^= 128
    with pytest.raises(ResumeError, match=r"the voxels of .* have changed"):
        stopped.run()


def test_workers_retries_timeout_and_the_spelling_of_a_setting_may_change(stopped):
    (stopped.folder / "link").symlink_to(stopped.input)
    stopped.settings |= {
        "workers": {"count": 7, "device": "cpu", "memory": "1GB"},
        "blocks": {"retries": 0, "timeout": "1h"},
        "input": {"path": "link", "normalize": {"from": [0, 255], "to": [0, 1]}},
        "roi": {"offset": [80, 8, 12], "shape": [480, 120, 160], "units": "world"},
    }
    assert json.loads(stopped.cli("plan", "--json", "--set", "model.compile=true").out)["done"] == 2
    assert stopped.run().computed == 2
    assert_whole(stopped)


def test_a_finished_run_says_so_and_touches_no_chunk(stopped):
    stopped.run()
    before = {f: f.stat().st_mtime_ns for f in (stopped.output / "0").rglob("*")}
    reply = stopped.cli("run")
    assert (reply.code, "already" in reply.out) == (0, True)
    assert {f: f.stat().st_mtime_ns for f in before} == before


def test_overwrite_resumes_an_unfinished_run_and_redoes_a_finished_or_changed_one(stopped):
    assert "--overwrite resumes" in stopped.cli("plan", "--overwrite").out
    assert stopped.run(overwrite=True).computed == 2
    assert stopped.run(overwrite=True).computed == 4
    unfinish(stopped, [0])
    stopped.set_raw(stopped.raw[::-1].copy())
    assert stopped.run(overwrite=True).computed == 4
    assert_whole(stopped)


@pytest.mark.parametrize("run_dir", [None, "run"])
@pytest.mark.parametrize("harm", ["deleted", "emptied", "emptied-format-3", "replaced"])
def test_a_lost_output_is_done_again(job, run_dir, harm):
    use(job, dtype="uint8", zarr_format=3 if "3" in harm else 2)
    job.settings |= {"run_dir": run_dir, "blocks": {"shape": [12, 16, 32]}}
    job.run()
    if harm.startswith("emptied"):
        for entry in job.output.glob("[!.]*"):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    else:
        shutil.rmtree(job.output)
    if harm == "replaced":
        write_volume(job.output, np.zeros((3, 12, 30, 40), np.uint8), (3, 12, 16, 32), **PLACED)
    assert job.status()["done"] == 0
    assert job.run().computed == 4
    assert_whole(job)


def test_an_output_of_zeros_is_not_taken_for_emptied(job):
    use(job, channels=[0])
    job.set_raw(np.zeros_like(job.raw))
    job.run()
    assert job.run().computed == 0
    assert 0 < sum(file.is_file() for file in (job.output / "0").rglob("*")) < 12


def test_an_output_replaced_by_other_data_is_refused(job):
    use(job)
    job.settings["run_dir"] = "run"
    job.run()
    write_volume(job.output, np.ones((3, 12, 30, 40), np.float32), **PLACED)
    with pytest.raises(OutputError, match="unknown origin"):
        job.run()


def test_one_deleted_output_of_two_is_done_again_and_swapped_ones_are_refused(job):
    use(job)
    outputs = [{"path": "a.zarr", "channels": 0}, {"path": "b.zarr", "channels": 1}]
    job.settings |= {"output": outputs, "run_dir": "run", "blocks": {}}
    job.run()
    shutil.rmtree(job.folder / "b.zarr")
    assert_close(np.concatenate([output.array[:] for output in job.run()]), shades(job.raw)[:2])
    outputs[0]["path"], outputs[1]["path"] = "b.zarr", "a.zarr"
    with pytest.raises(ResumeError, match=r"was output\.1 of this run"):
        job.run()


@pytest.mark.parametrize("run_dir", [None, "run"])
@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_job_folder_resumes_in_another_place(job, tmp_path_factory, relocate, run_dir):
    shutil.copy(models.__file__, job.folder)
    write_volume(job.folder / "mask.zarr", np.ones_like(job.raw), **PLACED)
    job.settings |= {
        "model": {"factory": "models.py:Shades"},
        "input": "raw.zarr/raw",
        "mask": "mask.zarr",
        "output": {"path": "out.zarr/affs", "dtype": "uint8"},
        "run_dir": run_dir,
    }
    job.run()
    unfinish(job, [0])
    (job.output / "0/0/0/0").unlink()
    job.folder = relocate(job.folder, tmp_path_factory.mktemp("elsewhere") / "job")
    assert job.run().computed == 1
    assert_whole(job, job.folder / "out.zarr/affs")
    assert not (job.output / "0/0/0/0").exists()


def test_one_run_folder_serves_neither_another_job_nor_a_copy_of_its_output(job):
    use(job)
    job.settings |= {"run_dir": "run", "blocks": {}}
    job.run()
    shutil.copytree(job.output, job.folder / "copy.zarr")
    for path in ("other.zarr", "copy.zarr"):
        use(job, path=path)
        with pytest.raises(ResumeError, match="a run_dir of its own"):
            job.run(overwrite=True)
    shutil.rmtree(job.output)
    assert job.run().computed == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [('{"version": 99, "novelty": 1}', "Upgrade blockpredict"), ('{"vers', "is damaged")],
)
def test_a_newer_or_damaged_plan_is_refused_even_with_overwrite(stopped, content, words):
    (stopped.run_folder / "plan.json").write_text(content)
    before = files_in(stopped.folder)
    for command in (["run", "--serial", "--overwrite"], ["plan"], ["status"]):
        reply = stopped.cli(*command)
        assert (reply.code, words in reply.err) == (2, True)
    assert files_in(stopped.folder) == before
