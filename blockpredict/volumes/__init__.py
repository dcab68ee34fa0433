"""Reading inputs and masks of any format as c, z, y, x, with their place in world space."""
