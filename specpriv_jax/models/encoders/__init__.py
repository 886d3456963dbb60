"""Encoders: `base.py` has the interface, and each kind is one module."""
