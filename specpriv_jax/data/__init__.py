"""Data sources, all read into one `Dataset` record."""
