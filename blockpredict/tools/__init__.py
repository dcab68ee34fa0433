"""Looking at a job before, during and after its run."""
