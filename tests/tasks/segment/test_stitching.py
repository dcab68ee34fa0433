"""`stitch`, for a method that takes its sections' labels from the input."""

import numpy as np
import pytest

from blockpredict import tables
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.stitching import StitchingMethod, StitchSettings
from tests.tasks.segment.flows_reference import numbered, stitched
from tests.tasks.segment.segmenting import as_segment_job, run


class GivenSections(StitchingMethod):
    Settings = StitchSettings

    def check(self, sample):
        pass

    def label_block(self, given):
        return Fragments.of_names(given.values[0].astype(np.int64), given.block, self.plan.shape)


@pytest.mark.parametrize(("stitch", "block"), [(0.2, (1, 12, 40)), (0.25, (4, 5, 23))])
def test_mutual_best_matches_are_linked_in_any_blocks_and_memory(job, monkeypatch, stitch, block):
    monkeypatch.setitem(tables.METHODS, "given", f"{__name__}:GivenSections")
    rng = np.random.default_rng(0)  # short runs along x, which tie often
    names = (rng.random((9, 12, 40)) < 0.3).cumsum().reshape(9, 12, 40) + np.c_[1:10][..., None]
    names[(names % 5 == 0) | (np.c_[:9][..., None] == 6)] = 0
    job.settings["blocks"]["shape"] = block
    settings = {"method": "given", "stitch": stitch, "min_size": 6, "memory": "100kB"}
    run(as_segment_job(job, np.uint16(names), **settings))
    np.testing.assert_array_equal(job.stored(), numbered(stitched(numbered(names), stitch), 6))
