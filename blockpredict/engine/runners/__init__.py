"""The ways of covering a region with passes of a model, and the runners that wrap them."""
