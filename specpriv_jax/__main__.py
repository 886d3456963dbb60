"""`python -m specpriv_jax` is `specpriv`."""

from specpriv_jax.cli import main

main()
