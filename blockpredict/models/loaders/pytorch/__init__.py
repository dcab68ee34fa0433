"""Loading torch models: factories with checkpoints, exported programs and TorchScript."""
