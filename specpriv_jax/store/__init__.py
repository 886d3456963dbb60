"""The folder of a run: its layout, and reading trained models back from it."""
