"""`output.meshes`: each object's surface, in neuroglancer's sharded multi-resolution format.

Cells of one fixed grid are meshed apart. Their faces pass through the centres of voxels, so both
sides find the same vertices there, and no simplification at any level moves those.
"""
