"""The ways to upload that an audit compares: references, releases, baselines and defences."""
