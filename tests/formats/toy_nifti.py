"""A NIfTI output, to show that a format is one file and one line in `tables.FORMATS`."""

import nibabel
import numpy as np
from funlib.geometry import Roi

from blockpredict.errors import ConfigError
from blockpredict.stages.exporter import FileExporter


class NiftiExporter(FileExporter):
    """Writes one channel of one time point, all at once."""

    label_dtype = "uint32"

    def check(self):
        if len(self.output.channels) > 1 and not self.output.is_labels:
            raise ConfigError(f"{self.output.path} can hold one channel. Set output.channels.")

    def write_file(self, draft, read):
        plan = self.plan
        affine = np.diag([*plan.voxel_size[::-1], 1])
        affine[:3, 3] = np.add(plan.offset, np.divide(plan.voxel_size, 2))[::-1]
        voxels = read(Roi((0, 0, 0), plan.shape), 0)[0]
        draft.write_bytes(nibabel.Nifti1Image(voxels.T, affine).to_bytes())
