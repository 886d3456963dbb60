"""Task models: `base.py` has the interface, and each kind is one module.

`trained` and `probe` are made here. The rest are a user's own, and share the functions in `own`.
`graph`, `function` and `remote` can be shown pictures, and each fills in `live.Live`.
"""
