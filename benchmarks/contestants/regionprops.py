"""A CSV file of scikit-image's `regionprops`, from labels and an image in memory."""

import sys

import numpy as np
import zarr
from skimage.measure import regionprops_table

if __name__ == "__main__":
    labels, image = (zarr.open_array(path)[:] for path in sys.argv[1:3])
    of_image = [f"intensity_{name}" for name in ("mean", "std", "min", "max")]
    table = regionprops_table(labels, image, ["label", "area", "centroid", "bbox", *of_image])
    np.savetxt(sys.argv[3], np.column_stack(list(table.values())), "%.12g", ",")
