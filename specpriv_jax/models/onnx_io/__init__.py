"""ONNX graphs as JAX functions, and JAX functions as ONNX graphs."""
