"""The segmentation methods, each a row of `tables.METHODS`."""
