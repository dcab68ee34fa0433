"""Where a sample won't do, statistics are of every voxel: by a stage, if the input is large."""

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import blockpredict
from blockpredict.errors import ResumeError, StopRunError
from blockpredict.geometry.distribution import Distribution
from blockpredict.scheduler.job import ActiveJob
from blockpredict.tasks import measuring
from blockpredict.volumes import value_sample
from tests import nets
from tests.jobs import write_volume
from tests.models.loaders.exports import save_bioimageio
from tests.reference import whole_pass

RANKS = [1, 99.9]
ROI = {"offset": [0, 0, 0], "shape": [6, 16, 32], "units": "voxels"}


@pytest.fixture
def large(monkeypatch):
    """A small volume counts as large."""
    monkeypatch.setattr(value_sample, "_MAX_VALUES", 4000)
    monkeypatch.setattr(value_sample, "_DECODED_BYTES", 1)
    monkeypatch.setattr(value_sample, "_CENSUS_BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(measuring, "_MOST_BYTES_WHILE_PLANNING", 0)


def sparse(seed=0):
    """Camera noise, and one bright spot that a sample misses or overrates."""
    raw = np.random.default_rng(seed).normal(110, 8, (8, 32, 96)).astype("uint16")
    raw[4:7, 20:24, 70:75] = 1500 + 100 * seed + np.arange(5)
    return raw


def use(job, raw, normalize=None):
    job.raw = raw
    write_volume(job.input, raw, (1,) * (raw.ndim - 3) + (2, 8, 8), axes=list("tzyx")[-raw.ndim :])
    job.settings["input"]["normalize"] = normalize or {"percentiles": RANKS}
    job.settings["roi"] = ROI


def assert_scaled_by_all_voxels(found, raw, normalize=None):
    low, high = np.percentile(raw, RANKS)
    zero, width = (raw.mean(), raw.std()) if normalize else (low, high - low)
    wanted = whole_pass(
        nets.unet(), raw, (4, 6, 6), (1, 2, 2), normalize=lambda x: (x - zero) / width
    )
    np.testing.assert_allclose(found, wanted[:, :6, :16, :32], rtol=0, atol=1e-5)


@settings(max_examples=30, deadline=None)
@given(st.sampled_from(["uint8", "int16", "float32", "uint32"]), st.integers(0, 99))
def test_counted_parts_have_the_statistics_of_the_whole(dtype, seed):
    random = np.random.default_rng(seed)
    values = (random.lognormal(2, 1, 5000).clip(0, 250) - 9 * (dtype[0] != "u")).astype(dtype)
    parts = np.split(values, np.sort(random.integers(0, 5000, 4)))
    found = Distribution.pooled(Distribution.of(part).counted() for part in parts)
    ranks, exact = [0, 0.3, 50, 99.9, 100], values.astype(float)
    assert (found.mean(), found.std()) == pytest.approx((exact.mean(), exact.std()), 1e-6)
    for method in ("linear", "inverted_cdf"):
        wanted = np.percentile(exact, ranks, method=method)
        np.testing.assert_allclose(found.percentiles(ranks, method), wanted, 1e-3, 1e-2)
        assert found.percentiles([0, 100], method) == [exact.min(), exact.max()]


@pytest.mark.parametrize("normalize", [None, "zscore"])
@pytest.mark.parametrize("by", ["planning", "workers"])
def test_a_sparse_volume_is_read_in_full(job, large, monkeypatch, normalize, by):
    monkeypatch.setattr(measuring, "_MOST_BYTES_WHILE_PLANNING", 1e9 * (by == "planning"))
    use(job, sparse(), normalize)
    assert ("whole input" in " ".join(blockpredict.plan(job.config).notes)) == (by == "workers")
    job.run()
    assert_scaled_by_all_voxels(job.stored(), job.raw, normalize)
    (stored,) = zarr.open_array(job.output).attrs["blockpredict"]["inputs"]
    assert "of the whole volume: " in stored["normalization"]["description"]
    assert job.status()["complete"] and job.run().computed == 0
    assert job.cli("verify", "--all").code == 0


def test_a_sample_whose_halves_agree_will_do(job, large):
    use(job, (np.indices((8, 32, 96)).sum(0) % 2 * 100).astype("uint16"), "zscore")
    job.run()
    assert [stage["name"] for stage in job.status()["stages"]] == ["s0"]


def test_worker_processes_go_on_with_the_revised_plan(job, large):
    use(job, sparse())
    job.run(serial=False)
    assert_scaled_by_all_voxels(job.stored(), job.raw)


def test_a_constant_volume_stops_the_job_once_that_is_known(job, large):
    use(job, np.full((8, 32, 96), 7, "uint16"))
    with pytest.raises(StopRunError, match="is constant"):
        job.run()


def test_each_time_point_has_its_own(job, large):
    use(job, np.stack([sparse(0), sparse(1)]))
    job.settings["input"]["time"] = "all"
    job.run()
    for found, raw in zip(job.stored(), job.raw, strict=True):
        assert_scaled_by_all_voxels(found, raw)


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_edit_outside_the_roi_redoes_the_blocks_only_if_it_changes_them(
    job, large, monkeypatch, is_killed
):
    use(job, sparse())
    job.run()
    stored = zarr.open_array(job.input)
    stored[7, 31, 95] = job.raw[7, 31, 95] = 111
    with pytest.raises(ResumeError, match="--redo changed"):
        job.run()
    assert job.run(redo="changed").computed == 2  # one block of the input, and the join
    stored[4:7, 20:24, 70:75] = job.raw[4:7, 20:24, 70:75] = 900
    if is_killed:  # between the statistics and the revised plan

        def killed(self):
            if not self.record.left("statistics").any():
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ActiveJob, "_revise", killed)
            job.run(redo="changed")
        assert not job.status()["complete"]
    job.run(redo=() if is_killed else "changed")
    assert_scaled_by_all_voxels(job.stored(), job.raw)


@pytest.mark.parametrize(("ranks", "agrees"), [([10, 90], True), ([0, 100], False)])
def test_no_sample_gives_a_package_its_extremes(job, large, ranks, agrees):
    raw = (np.indices((1, 64, 96)).sum(0) % 2 * 100).astype("uint16")
    raw[0, 33, 51] = 400
    net, example = torch.nn.Conv2d(1, 1, 1), torch.from_numpy(raw[None, :, :16, :16] / 1).float()
    scaling = {
        "id": "scale_range",
        "kwargs": {"min_percentile": ranks[0], "max_percentile": ranks[1]},
    }
    package = save_bioimageio(net, example, job.folder / "m.zip", preprocessing=[scaling])
    write_volume(job.input, raw, (1, 8, 8))
    job.settings |= {"model": {"file": str(package)}, "blocks": {}}
    job.run()
    wanted = net(torch.from_numpy(raw / (100 if agrees else 400)).float()).detach()
    np.testing.assert_allclose(job.stored()[0], wanted, rtol=0, atol=1e-5)
    assert len(job.status()["stages"]) == (1 if agrees else 3)


def test_a_named_region_has_workers_count_every_input_again(job, large):
    use(job, sparse())
    other = write_volume(job.folder / "other.zarr", sparse(1), (2, 8, 8), axes=list("zyx"))
    job.settings["model"] = {"factory": "tests.outputs.models:Difference"}
    job.settings["input"] = [job.settings["input"], job.settings["input"] | {"path": other}]
    job.run()
    zarr.open_array(other)[:2, :8, 80:] = 3000
    job.run(redo="0:2,0:8,80:96")
    redone = job.stored()
    job.run(overwrite=True)
    np.testing.assert_allclose(redone, job.stored(), rtol=0, atol=1e-5)
