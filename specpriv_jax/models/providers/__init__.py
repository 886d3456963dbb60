"""Task models: `base.py` has the interface, and each kind is one module.

`trained` and `probe` are made here, and share `made`. `recorded`, `graph`, `function` and `remote`
are a user's, and share `own`; the last three can be shown pictures, and share `live` too.
"""
