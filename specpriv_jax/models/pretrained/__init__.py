"""Frozen pretrained networks, and the features that they give for pictures."""
