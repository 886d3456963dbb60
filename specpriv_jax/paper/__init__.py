"""The losses, one equation to a function."""
