"""`python train.py ...` is `specpriv train ...`."""

import sys

from specpriv_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
