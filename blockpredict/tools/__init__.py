"""Tools that inspect a job before, during and after its run, and the demo."""
