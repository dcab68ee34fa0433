"""Marching cubes and simplifying for each object of a volume in memory. Nothing is written."""

import sys

import numpy as np
import pyfqmr
import zarr
from bioimage_cpp.mesh import marching_cubes
from scipy import ndimage

if __name__ == "__main__":
    labels = zarr.open_array(sys.argv[1])[:]
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box:
            mesh = marching_cubes(np.pad(labels[box] == label, 1), 0.5, method="lorensen")
            simplifier = pyfqmr.Simplify()
            simplifier.setMesh(*mesh[:2])
            simplifier.simplify_mesh(24, 3, 2, 8, verbose=False, alpha=3 / 64, K=1)
            simplifier.getMesh()
