import jax
import jax.numpy as jnp
import optax

import rpropx


def loss(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


# The whole loop, compiled:
result = rpropx.minimize(loss, jnp.zeros(2))
print(result.params, result.message)

# Or one step at a time, like any Optax optimizer:
optimizer, x = rpropx.accelerated_rprop(), jnp.zeros(2)
state = optimizer.init(x)
for _ in range(100):
    value, grad = jax.value_and_grad(loss)(x)
    updates, state = optimizer.update(grad, state, x, value=value)
    x = optax.apply_updates(x, updates)
print(x)
