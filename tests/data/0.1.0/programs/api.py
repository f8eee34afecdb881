import jax.numpy as jnp

import rpropx


def loss(x, a):
    return (a - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


first = rpropx.minimize(loss, jnp.zeros(2), args=(1.5,), max_steps=10)
assert first.status == rpropx.Status.STEP_LIMIT

rest = rpropx.minimize(loss, first.params, args=(1.5,), state=first.state)
assert rest.success
