"""The training loop, devices, optimisers and checkpoints."""
