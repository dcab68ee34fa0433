"""The files through which a scheduler, its workers and `status` know of each other."""
