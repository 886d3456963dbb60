"""The settings: their schema, their checks and the order in which sources override."""
