"""Networks. No module here does I/O."""
