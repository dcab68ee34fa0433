"""Half-finished runs that earlier releases left. Never regenerate one: add the next version's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from safetensors.torch import load_file

import blockpredict
from blockpredict.cli import invoke
from blockpredict.plan_file import RUN_FOLDER_VERSION
from tests.reference import whole_pass


@pytest.mark.parametrize("version", range(1, RUN_FOLDER_VERSION + 1))
def test_a_stored_run_resumes_where_it_stopped(tmp_path, version):
    folder = shutil.copytree(Path(__file__).parent / f"stored/version-{version}", tmp_path / "job")

    result = blockpredict.run(folder / "job.yaml", serial=True)

    assert result.computed == 3  # the last block, and both of the lower level
    net, raw = torch.nn.Conv3d(1, 2, 3), zarr.open_array(folder / "raw.zarr/raw")[:]
    net.load_state_dict(load_file(folder / "weights.safetensors"))
    expected = whole_pass(
        lambda x: net(x).sigmoid(),
        raw,
        (1, 1, 1),
        (1, 1, 1),
        normalize=lambda x: (x - raw.mean()) / raw.std(),
    )
    expected[..., :8] = 0
    np.testing.assert_allclose(result[1].array[:], expected, rtol=0, atol=1e-5)
    assert np.abs(result[0].array[:] - 255 * expected).max() < 0.51
    assert invoke(["verify", str(folder / "job.yaml"), "--all"]) == 0
