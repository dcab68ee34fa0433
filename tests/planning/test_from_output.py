"""An output names the job that made it, wherever it has been moved."""

import shutil
from pathlib import Path

import pytest

from blockpredict.errors import ConfigError
from blockpredict.jobs.from_output import config_of_output
from tests.jobs import noise
from tests.outputs.shades import use

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("run", "name", "path", "format"),
    [
        ("version-2-tiff", "values.ome.tif", "values.ome.tif", "tiff"),
        ("version-2-tiff", "values.ome.tif.blockpredict", "values.ome.tif", "tiff"),
        ("version-2-precomputed", "values", "values", "precomputed"),
        ("version-2-precomputed", "values.precomputed.blockpredict/s0", "values", "precomputed"),
    ],
)
def test_an_earlier_release_recorded_the_path_of_the_blocks(tmp_path, run, name, path, format):
    folder = shutil.copytree(STORED / run, tmp_path / "copy")
    config = config_of_output(str(folder / name))
    assert (config.output[0].path, config.output[0].format) == (str(folder / path), format)
    assert config.input[0].path == str(folder / "raw.zarr/raw")
    assert (config.run_folder / "plan.json").exists()


def test_each_output_leads_to_all_of_them(job):
    job.set_raw(noise((6, 16, 16)))
    use(job)
    job.settings["output"] = ["work/out.zarr/a", "work/b.tif", "precomputed://work/c"]
    job.run()
    moved = (job.folder / "work").rename(job.folder / "moved")
    names = {"out.zarr/a": "zarr", "b.tif": "tiff", "c": "precomputed"}
    for name in names:
        outputs = config_of_output(str(moved / name)).output
        assert {str(Path(o.path).relative_to(moved)): o.format for o in outputs} == names


def test_another_file_is_refused(tmp_path):
    (tmp_path / "a.tif").touch()
    with pytest.raises(ConfigError, match="neither a config file nor an output"):
        config_of_output(str(tmp_path / "a.tif"))
