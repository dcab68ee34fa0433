"""The stored plan with its migrations, and the geometry, tiling and cost that it is made of."""
