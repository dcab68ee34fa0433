"""`method: agglomerate`, with its merge in bands, its graph and its fragments."""
