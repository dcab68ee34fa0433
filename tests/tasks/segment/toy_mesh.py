"""A toy key of `output`: an OBJ file with a vertex for each voxel on an object's surface."""

import numpy as np
from funlib.geometry import Roi
from scipy import ndimage

from blockpredict.config.fields import Location
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.outputs.arrays import OutputArray
from blockpredict.stages.extra import Extra
from blockpredict.stages.file_export import FileExport, OneFile
from blockpredict.stages.stage import everything


class Mesh(Extra):
    """Needs the merge for each object's box, and the labels within it."""

    Setting, task, purpose = Location, "segment", "draws objects"

    def stages(self, setting, earlier):
        plan, needs = earlier["s0"].plan, (everything(earlier["merge"]), everything(earlier["s0"]))
        own = {
            "blocks": BlockGrid(plan.shape, plan.shape),
            "product": OneFile(setting, plan, "mesh"),
        }
        return [MeshExport(plan=plan, name="mesh", title="Mesh", needs=needs, **own)]


class MeshExport(FileExport):
    """Writes all objects in one block."""

    def write_file(self, draft, check):
        labels = OutputArray(self.plan, self.plan.outputs[0], 0)
        with draft.open("w") as file:
            for label, row in enumerate(self.needs[0].stage.measures(0), 1):
                own = labels.read(Roi(row["begin"], row["end"] - row["begin"]))[0] == label
                file.write(f"o {label}\n")
                for z, y, x in np.argwhere(own & ~ndimage.binary_erosion(own)) + row["begin"]:
                    file.write(f"v {x} {y} {z}\n")
