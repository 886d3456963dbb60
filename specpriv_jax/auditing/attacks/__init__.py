"""Attacks on uploads: attributes, identity and inversion. `ATTACKERS` is the registry."""

from specpriv_jax.auditing.attacks.base import Attacker
from specpriv_jax.auditing.attacks.linear import Linear
from specpriv_jax.auditing.attacks.mlp import MlpAttacker
from specpriv_jax.auditing.attacks.table import TableAttacker
from specpriv_jax.auditing.attacks.trees import Trees

# The earlier one wins a tie. An attacker's `repr` must show its settings: it is in the cache's key.
ATTACKERS: dict[str, Attacker] = {
    "table": TableAttacker(),
    "linear": Linear(),
    "mlp": MlpAttacker(),
    "trees": Trees(),
}
