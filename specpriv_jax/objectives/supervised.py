"""Losses against labels or a teacher. Each takes arrays (n, columns) and returns (n,)."""

import chex
import jax
import optax

Array = jax.Array


def many_heads_error(logits: Array, targets: Array) -> Array:
    """The sum of logistic losses over columns of 0 and 1. A negative target is unknown."""
    chex.assert_equal_shape([logits, targets])
    errors, known = optax.sigmoid_binary_cross_entropy(logits, targets == 1), targets >= 0
    return (errors * known).sum(1)


def distillation_error(student: Array, teacher: Array, temperature: float) -> Array:
    """T^2 KL(softmax(teacher / T) || softmax(student / T)) (Hinton et al. 2015)."""
    chex.assert_equal_shape([student, teacher])
    logs = [jax.nn.log_softmax(logits / temperature) for logits in (student, teacher)]
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(*logs)
