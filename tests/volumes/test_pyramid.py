import h5py
import numpy as np
import pytest

from blockpredict.config import InputConfig
from blockpredict.volumes.pyramid import coarse_level
from tests.volumes import files
from tests.volumes.single_files import write_imaris

FINE = files.noise((4, 32, 32))
COARSE = FINE[::2, ::2, ::2].copy()


def ome(folder):
    levels = {"0": (FINE, [files.scale(4, 4, 4)]), "1": (COARSE, [files.scale(8, 8, 8)])}
    return files.write_ome(folder, levels, "zyx")


def precomputed(folder):
    files.write_precomputed(folder, FINE, (4, 4, 4))
    return files.write_precomputed(folder, COARSE, (8, 8, 8))


def n5(folder):
    files.write_n5(folder, COARSE, name="s1")
    return files.write_n5(folder, FINE, {"resolution": [4, 4, 4]}, name="s0")


@pytest.mark.parametrize(
    ("write", "inner"), [(ome, ""), (ome, "0"), (precomputed, ""), (precomputed, "4_4_4"), (n5, "")]
)
def test_the_first_level_that_is_small_enough_is_found(tmp_path, write, inner):
    path = write(tmp_path) / inner
    volume, config = files.opened(path), InputConfig(path=path)
    level = coarse_level(volume, config, COARSE.nbytes)
    assert np.array_equal(level.read(level.roi)[0], COARSE)
    assert (level.info.voxel_size, level.info.offset) == ((8, 8, 8), volume.info.offset)
    assert coarse_level(volume, config, COARSE.nbytes - 1) is None


def test_the_levels_of_an_imaris_image_are_its_own(tmp_path):
    with h5py.File(path := write_imaris(tmp_path, FINE), "r+") as file:
        file.copy("DataSet", "DataSet1")
        file["DataSet1/ResolutionLevel 1/TimePoint 0/Channel 0/Data"][...] = 7
    path /= "DataSet1"
    with files.opened(path) as volume, coarse_level(volume, InputConfig(path=path), 2048) as level:
        assert (level.read(level.roi) == 7).all()
