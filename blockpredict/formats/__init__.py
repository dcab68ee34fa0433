"""The file formats that are read and written. `tables.py` lists them."""
