"""`method: custom`: the user's function from an image to labels, on the tiles of one grid."""
