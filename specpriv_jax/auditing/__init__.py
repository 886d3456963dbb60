"""Attackers, baselines, figures and the report."""
