"""`specpriv serve`. It needs no JAX, keeps no upload and logs no request."""
