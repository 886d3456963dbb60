"""`kind: concepts`: a few entries of a dictionary that was learned without labels."""
