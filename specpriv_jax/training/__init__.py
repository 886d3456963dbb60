"""Runs the phases on real data: plans a run, then trains what it lacks."""
