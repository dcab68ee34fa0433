"""The compiled loops of the methods. Importing any of them needs numba, and takes a second."""
