"""The report: its fields, its words, its page, and the comparison of several."""
