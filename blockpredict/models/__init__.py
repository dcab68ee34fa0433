"""Loading a model (`loaders`) and finding its geometry (`tracing`)."""
