"""The training phases. Each module has a `Problem`, an `init` and a pure `step`:

    state = phase.init(problem, key)
    state, metrics = jax.jit(phase.step)(problem, state, batch, key)

A `Problem` is a pytree of what stays fixed: settings, networks and frozen weights. Under `pmap`,
pass its `axis_name` to `step` and give every device the same key. A problem's `optimizer` is any
optax transformation, or a schedule of learning rates for the optimiser that the settings name.
"""
