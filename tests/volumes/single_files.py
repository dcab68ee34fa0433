"""Writers of `.npy`, MRC, NIfTI, Imaris and BigDataViewer files. Each returns the path to open."""

import h5py
import mrcfile
import nibabel
import numpy as np


def write_npy(folder, data):
    np.save(folder / "data.npy", data)
    return folder / "data.npy"


def write_mrc(folder, data, voxel_size=None, **header):
    with mrcfile.new(folder / "data.mrc", data, overwrite=True) as mrc:
        if voxel_size:
            mrc.voxel_size = voxel_size[::-1]
        for name, value in header.items():
            mrc.header[name] = value
    return folder / "data.mrc"


def write_nifti(folder, data, name="data.nii", voxel_size=(1, 1, 1), scaling=(None, None)):
    image = nibabel.Nifti1Image(data.T, np.diag([*voxel_size[::-1], 1]))
    image.header.set_xyzt_units("micron")
    image.header.set_slope_inter(*scaling)
    nibabel.save(image, folder / name)
    return folder / name


def write_imaris(folder, data, extent=(1, 1, 1)):
    """Lay out two levels as the format's description has them. Its own writer needs Windows."""

    def describe(group, names, values):
        for name, value in zip(names, values, strict=True):
            group.attrs[name] = np.frombuffer(str(value).encode(), "S1")

    data = data.reshape((1,) * (5 - data.ndim) + data.shape)
    with h5py.File(folder / "data.ims", "w") as file:
        image = file.create_group("DataSetInfo/Image")
        describe(image, ["ExtMin2", "ExtMin1", "ExtMin0", "Unit"], [-10, -10, -10, "um"])
        describe(image, ["ExtMax2", "ExtMax1", "ExtMax0"], [f"{e - 10:.3f}" for e in extent])
        for number, level in enumerate([data, data[..., 1::2, 1::2]]):
            for t, c in np.ndindex(data.shape[:2]):
                name = f"DataSet/ResolutionLevel {number}/TimePoint {t}/Channel {c}"
                group = file.create_group(name)
                describe(group, [f"ImageSize{axis}" for axis in "ZYX"], level.shape[2:])
                padded = np.pad(level[t, c], [(0, -n % 16) for n in level.shape[2:]])
                group.create_dataset("Data", data=padded, chunks=(16, 16, 16), compression="gzip")
    return folder / "data.ims"


def write_bigdataviewer(folder, data):
    setup = "<ViewSetup><id>0</id><voxelSize><size>1 1 1</size></voxelSize></ViewSetup>"
    (folder / "data.xml").write_text(f"<SpimData><ViewSetups>{setup}</ViewSetups></SpimData>")
    with h5py.File(folder / "data.h5", "w") as file:
        file["s00/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
        for number, level in enumerate([data, data[:, 1::2, 1::2]]):
            file.create_dataset(f"t00000/s00/{number}/cells", data=level.view("int16"), chunks=True)
    return folder / "data.h5/t00000/s00/0/cells"
