"""What leaves the client: `base.py` has the interface, and each kind is one module."""
