import jax
import jax.numpy as jnp
import numpy as np
import optax

import rpropx

x = np.random.default_rng(0).standard_normal((1050, 3))
y = x @ [1.0, -2.0, 0.5]


def loss(w, x, y):
    return ((x @ w - y) ** 2).mean()


result = rpropx.minimize(rpropx.chunked(loss, 100), jnp.zeros(3), args=(x, y))
assert result.success

firsts = range(0, len(x), 100)
optimizer = rpropx.accumulate(rpropx.accelerated_rprop(), num_chunks=len(firsts))


@jax.jit
def step(w, state, x, y):
    value, grads = jax.value_and_grad(loss)(w, x, y)
    updates, state = optimizer.update(grads, state, w, value=value, weight=len(y))
    return optax.apply_updates(w, updates), state


w = jnp.zeros(3)
state = optimizer.init(w)
for _ in range(30):
    for i in firsts:
        w, state = step(w, state, x[i : i + 100], y[i : i + 100])
assert loss(w, x, y) < 1e-6
