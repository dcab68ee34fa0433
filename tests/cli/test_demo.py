"""The `demo` command."""

import json
import sys

import pytest
import zarr

from blockpredict.cli import invoke

pytestmark = pytest.mark.slow


def test_it_goes_from_raw_voxels_to_scored_cells(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert invoke(["demo", "demo"]) == 0
    assert "VOI split" in capsys.readouterr().out
    cells = zarr.open_array("demo/prediction.zarr/cells")[:]
    assert len((tmp_path / "demo/cells.csv").read_text().splitlines()) == cells.max() + 1

    assert invoke(["score", "demo/cells.yaml", "--truth", "demo/cells.zarr/cells", "--json"]) == 0
    (score,) = json.loads(capsys.readouterr().out)["jobs"]
    assert score["voi_split"] + score["voi_merge"] < 0.3
    for config in ("config.yaml", "cells.yaml"):
        assert invoke(["status", f"demo/{config}", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert all(job["complete"] for job in found.get("jobs", [found]))


def test_without_numba_it_stops_at_the_boundaries(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert invoke(["demo", str(tmp_path)]) == 0
    said = " ".join(" ".join(capsys.readouterr()).split())
    assert "It is skipped" in said and "segment" in said
    assert zarr.open_array(tmp_path / "prediction.zarr/boundaries").attrs["blockpredict"][
        "complete"
    ]
