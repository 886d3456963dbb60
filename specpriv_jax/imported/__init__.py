"""A task model that the user brings: an ONNX graph run in JAX, or a JAX function."""
