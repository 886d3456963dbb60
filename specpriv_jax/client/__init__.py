"""What runs on the user's device. Nothing here imports JAX."""
