"""From `for_each` and `steps` to jobs. No model is loaded here."""

import h5py
import pytest

from blockpredict.errors import ConfigError
from blockpredict.jobs.expanding import load_jobs

MODEL = "model: {file: net.pt2}\n"
CHAIN = """
for_each: {crop: [a, b], gain: [1, 2]}
workers: {launcher: slurm, queue: gpu, setup: "echo ${HOME} {crop}"}
output: {dtype: uint8}
steps:
  late:
    model: {factory: "net.py:Net", args: {gain: "{gain}"}}
    input: ["{crop}.tif", "out.zarr/{crop}/early"]
    output: "out.zarr/{crop}/late-{gain:02d}"
    workers: {queue: cpu}
  early: {model: {file: net.pt2}, input: "{crop}.tif", output: "out.zarr/{crop}/early"}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=(), only=()):
        (tmp_path / "jobs.yaml").write_text(text)
        return load_jobs(tmp_path / "jobs.yaml", overrides, only)

    return load


def names(jobs):
    return [job.name for job in jobs.selected]


def touch(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()


def test_steps_are_ordered_by_their_paths_and_shared_where_they_can_be(load, tmp_path):
    jobs = load(CHAIN)
    assert names(jobs)[:3] == [
        "crop=a step=early",
        "crop=b step=early",
        "crop=a gain=1 step=late",
    ]
    last = jobs.selected[-1]
    assert (len(jobs.selected), last.earlier) == (6, [jobs.selected[1]])
    assert last.config.model.args == {"gain": 2}
    assert (last.config.output[0].path, last.config.output[0].dtype) == (
        f"{tmp_path}/out.zarr/b/late-02",
        "uint8",
    )
    workers = last.config.workers
    assert (workers.launcher, workers.queue, workers.setup) == (
        "slurm",
        "cpu",
        ("echo ${HOME} {crop}",),
    )
    assert jobs.session_folder.parents[2] == tmp_path


def test_only_and_set(load):
    assert names(load(CHAIN, only=["crop=b", "gain=2"])) == [
        "crop=b step=early",
        "crop=b gain=2 step=late",
    ]
    assert len(load(CHAIN, only=["step=late", "gain=1", "gain=2"]).selected) == 4
    changed = load(CHAIN, ["steps.early.model.precision=float32", "for_each.crop=[c]"])
    assert [job.config.model.precision for job in changed.selected] == [
        "float32",
        "tf32",
        "tf32",
    ]
    with pytest.raises(ConfigError, match="values of crop are: a, b"):
        load(CHAIN, only=["crop=z"])


def test_found_files_come_in_natural_order_without_hidden_ones(load, tmp_path):
    touch(
        tmp_path,
        "in/c10.tif",
        "in/c9.tif",
        "in/._c9.tif",
        "in/{x} [1].tif",
        "in/notes.txt",
        "in/sub/d.tif",
    )
    found = load(MODEL + 'for_each: {n: found}\ninput: "in/{n}.tif"\noutput: "o.zarr/{n}"')
    assert names(found) == ["n=c9", "n=c10", "n={x} [1]"]
    assert found.selected[2].config.input[0].path == f"{tmp_path}/in/{{x}} [1].tif"


def test_found_members_of_groups_and_several_names(load, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t0/raw"] = file["t1/raw"] = file["t2/labels"] = [0]
    text = 'for_each: {f: found, t: found}\ninput: "{f}.h5/{t}/raw"\noutput: "o.zarr/{f}/{t}"'
    assert names(load(MODEL + text)) == ["f=a t=t0", "f=a t=t1"]


def test_outputs_beside_the_inputs_are_not_found(load, tmp_path):
    touch(tmp_path, "d.zarr/zarr.json", "d.zarr/a/zarr.json", "d.zarr/a_pred/zarr.json")
    text = 'for_each: {n: found}\ninput: "d.zarr/{n}"\noutput: "d.zarr/{n}_pred"'
    assert names(load(MODEL + text)) == ["n=a"]


def test_a_list_of_mappings_and_a_shared_run_dir(load, tmp_path):
    text = 'for_each: [{n: a, v: [1, 2, 3]}, {n: b, v: [4, 5, 6]}]\nrun_dir: runs\noutput: "s3://b/{n}"\n'
    jobs = load(MODEL + text + 'input: {path: in.tif, voxel_size: "{v}"}').selected
    assert [job.config.input[0].voxel_size for job in jobs] == [(1, 2, 3), (4, 5, 6)]
    assert (
        len(
            {
                job.config.run_folder
                for job in jobs
                if tmp_path / "runs" in job.config.run_folder.parents
            }
        )
        == 2
    )


def test_without_for_each_braces_are_ordinary(load):
    [job] = load(MODEL + 'input: "{a}.tif"\noutput: o.zarr').selected
    assert job.config.input[0].path.endswith("/{a}.tif")


EACH = MODEL + "for_each: {n: [a, b]}\n"
LOOP = "steps:\n  a: {input: b.zarr, output: a.zarr}\n  b: {input: a.zarr, output: b.zarr}"
REFUSALS = {
    EACH + 'input: {n}\noutput: "{n}.zarr"': 'input is {n} without quotes.*Write "{n}"',
    EACH + 'input: {n}.tif\noutput: "{n}.zarr"': "line 3.*in quotes",
    EACH + 'input: "{m}.tif"\noutput: "{n}.zarr"': "no name `m`",
    EACH + "input: a.tif\noutput: o.zarr": "used nowhere",
    EACH + 'input: "{n}.tif"\noutput: o.zarr': "n=a and n=b both write.*Put {n} into",
    EACH + 'input: a.tif\noutput: {path: "{n}.zarr", dtype: int3}': "line 4: for n=a, output.dtype",
    MODEL + 'for_each: {n: found}\ninput: "{n}.tif"\noutput: "{n}.zarr"': "nothing matches",
    MODEL + 'for_each: {n: 3}\ninput: "{n}.tif"\noutput: "{n}.zarr"': "Give a list",
    MODEL + LOOP: "in a cycle: step=a, then step=b, then step=a",
    MODEL + "steps:\n  a:\n    input: a.tif\n    outptu: o.zarr": "line 5.*Did you mean `output`",
    MODEL + "foreach: {}\ninput: a.tif\noutput: o.zarr": "Did you mean `for_each`",
    MODEL + f"for_each: { {n: list(range(50)) for n in 'abc'} }\n"
    'input: a.tif\noutput: "{a}/{b}/{c}"': "125,000 jobs; the limit is 100,000",
}


@pytest.mark.parametrize("text", REFUSALS, ids=REFUSALS.values())
def test_refusals(load, text):
    with pytest.raises(ConfigError, match=REFUSALS[text]):
        load(text)
