"""`python evaluate.py ...` is `specpriv evaluate ...`."""

import sys

from specpriv_jax.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
