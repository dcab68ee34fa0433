"""Handing out blocks, and keeping track of them in the run folder."""
