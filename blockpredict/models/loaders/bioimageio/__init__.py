"""Loading bioimage.io packages."""
