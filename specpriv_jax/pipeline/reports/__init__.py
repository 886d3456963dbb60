"""What an audit stores in a run: the fields of report.json, and how to read its leaks."""
