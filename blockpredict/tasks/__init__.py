"""What a job can do: predict or segment."""
