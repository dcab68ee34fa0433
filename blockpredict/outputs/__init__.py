"""Creating, inspecting and writing the output arrays."""
