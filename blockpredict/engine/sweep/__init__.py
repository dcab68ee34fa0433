"""Running a model on a region as a sweep: a few rows at a time, with none computed twice."""
