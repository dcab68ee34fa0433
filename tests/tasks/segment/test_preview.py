"""`preview` draws outlines over the raw data."""

import numpy as np

from blockpredict.config.loading import load_config
from blockpredict.jobs.expanding import load_jobs
from blockpredict.tools.picture import section_image
from blockpredict.tools.preview import make_preview
from tests.jobs import preview_of, write_volume
from tests.tasks.segment.segmenting import as_segment_job, run


def test_a_chain_looks_the_same_before_and_after_it_has_run(job):
    raw = np.zeros((2, 1, 20, 30), np.uint8)
    raw[1, 0, 5:15, 5:15], raw[1, 0, :, 20:] = 250, 100
    write_volume(job.input, raw, axes=list("tzyx"))
    model = {"factory": "torch.nn:Threshold", "args": {"threshold": 0.5, "value": 0}}
    del job.settings["model"], job.settings["output"]
    job.settings["input"]["time"] = [1, 0]
    job.settings["steps"] = {
        "a": {
            "model": model | {"input_shape": [1, 10, 10]},
            "output": {"path": "a.zarr", "dtype": "uint8"},
        },
        "b": {"segment": {"method": "components"}, "input": "a.zarr", "output": "b.zarr"},
    }

    def picture():
        jobs = load_jobs(job.config, only=["step=b"])
        panel = make_preview(jobs, jobs.selected[0], None).panels[1]
        return np.asarray(section_image(panel, 0, (30, 20))).astype(int)

    before = picture()
    assert not (job.folder / "a.zarr").exists()
    outline = raw[1, 0] == 250
    outline[6:14, 6:14] = False
    assert np.array_equal(np.ptp(before, axis=2) > 100, outline)
    assert (before[:, 20:] == 102).all()  # only the raw data has this
    run(job, "--only", "step=a")
    assert np.array_equal(picture(), before)


def test_peaks_near_the_section_are_drawn(job):
    values = np.zeros((7, 30, 30), np.uint8)
    values[2, 5, 5] = values[0, 20, 20] = 255
    panel = preview_of(load_config(as_segment_job(job, values, method="peaks").config)).panels[1]
    assert (panel.look, np.argwhere(panel.sections[0]).tolist()) == ("points", [[5, 5]])
