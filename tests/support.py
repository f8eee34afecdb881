"""The optimizers under test, and the loops that drive them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rpropx

ELEMENTWISE = ["rprop_minus", "rprop_plus", "irprop_minus", "irprop_plus"]
RPROPS = [*ELEMENTWISE, "irprop_plus_full"]
ADPBPS = ["adpbp90a", "adpbp90b"]
CLASSIC = RPROPS + ADPBPS

# A new optimizer joins every shared suite through one line here.
OPTIMIZERS = {
    "rprop_minus": dict(needs_value=False, local=True),
    "rprop_plus": dict(needs_value=False, local=True),
    "irprop_minus": dict(needs_value=False, local=True),
    "irprop_plus": dict(needs_value=True, local=True),
    "irprop_plus_full": dict(needs_value=True, local=False),
    "adpbp90a": dict(needs_value=True, local=True),
    "adpbp90b": dict(needs_value=True, local=True),
    "accelerated_rprop": dict(needs_value=True, local=False),
    "minibatch_rprop": dict(needs_value=False, local=False),
}
NEED_VALUE = [name for name, traits in OPTIMIZERS.items() if traits["needs_value"]]


def each(names=OPTIMIZERS):
    """Run a test once for each optimizer's factory, passed as `make`."""
    return pytest.mark.parametrize("make", [getattr(rpropx, n) for n in names], ids=list(names))


def stepper(optimizer, loss):
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(optax.tree.conj(grads), state, params, value=value)
        return optax.apply_updates(params, updates), state

    return step


def train(optimizer, loss, params, steps, state=None):
    """The last parameters, the last state, and the parameters after each step."""
    step = stepper(optimizer, loss)

    def body(carry, _):
        carry = step(*carry)
        return carry, carry[0]

    params = jax.tree.map(jnp.asarray, params)
    state = optimizer.init(params) if state is None else state
    (params, state), path = jax.lax.scan(body, (params, state), length=steps)
    return params, state, path


def feed(optimizer, params, grads, values=None):
    """Feed given gradients and values. Return the updates, parameters and states of each step."""

    def body(carry, inputs):
        params, state = carry
        updates, state = optimizer.update(inputs[0], state, params, value=inputs[1])
        params = optax.apply_updates(params, updates)
        return (params, state), (updates, params, state)

    if isinstance(grads, list):
        grads = jnp.array(grads, float)
    if values is None:
        values = -np.arange(len(jax.tree.leaves(grads)[0]))
    params = jax.tree.map(jnp.asarray, params)
    return jax.lax.scan(
        body, (params, optimizer.init(params)), (grads, jnp.asarray(values, float))
    )[1]


def start(dtype="float32"):
    return {"w": jnp.linspace(-1, 1, 12, dtype=dtype).reshape(4, 3), "b": jnp.full(4, 0.25, dtype)}


def bowl(params, centre=0.7):
    """A quadratic with its minimum, 0, where every coordinate is `centre`."""
    total = jnp.zeros((), float)
    for x in jax.tree.leaves(params):
        x = x.astype(complex if jnp.iscomplexobj(x) else float)
        weights = jnp.linspace(0.5, 2, x.size).reshape(x.shape)
        total += (weights * ((x.real - centre) ** 2 + x.imag**2)).sum()
    return total


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def is_finite(tree):
    return all(bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(tree))
