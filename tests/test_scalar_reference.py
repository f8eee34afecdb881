"""Each classic rule against a plain implementation in Python floats, on random input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from support import CLASSIC, slow

import rpropx


def sign(x):
    return (x > 0) - (x < 0)


def adapted(size, agreement, o):
    if agreement > 0:
        return min(o["eta_plus"] * size, o.get("max_step_size", np.inf))
    if agreement < 0:
        return max(o["eta_minus"] * size, o.get("min_step_size", 0))
    return size


def signs(grad, o):
    return [sign(g) if abs(g) >= o["grad_threshold"] else 0 for g in grad]


def elementwise(name, o, grads, values):
    n = len(grads[0])
    size, remembered, move, last_value = [o["learning_rate"]] * n, [0] * n, [0] * n, np.inf
    for grad, value in zip(grads, values):
        for i, s in enumerate(signs(grad, o)):
            size[i] = adapted(size[i], s * remembered[i], o)
            if s * remembered[i] >= 0 or name == "rprop_minus":
                move[i], remembered[i] = -s * size[i], s
            else:
                undo = name == "rprop_plus" or (name == "irprop_plus" and value > last_value)
                move[i], remembered[i] = -move[i] if undo else 0, 0
        last_value = value
        yield list(move), list(size)


def full(name, o, grads, values):
    n = len(grads[0])
    size, remembered, step, accepted = [o["learning_rate"]] * n, [0] * n, [0] * n, np.inf
    for grad, value in zip(grads, values):
        now, back = signs(grad, o), [0] * n
        if value <= accepted:
            size = [adapted(d, s * r, o) for d, s, r in zip(size, now, remembered)]
            remembered, accepted = now, value
        else:
            back = [-d for d in step]
            size = [adapted(d, min(s * r, 0), o) for d, s, r in zip(size, now, remembered)]
            if [-s * d for s, d in zip(now, size)] == step:
                size = [adapted(d, -1, o) for d in size]
        step = [-s * d for s, d in zip(now, size)]
        yield [b + d for b, d in zip(back, step)], size


def adpbp(name, o, grads, values):
    n = len(grads[0])
    rate, last_grad, velocity, step = [o["learning_rate"]] * n, [0] * n, [0] * n, [0] * n
    reference, undid = np.inf, False
    for grad, value in zip(grads, values):
        rate = [adapted(r, sign(g) * sign(p), o) for r, g, p in zip(rate, grad, last_grad)]
        last_grad = grad
        if name == "adpbp90b" and value > reference + 1e-4 and not undid:
            undid = True
            yield [-d for d in step], rate
            continue
        back = step if name == "adpbp90a" and value > reference else [0] * n
        reference, undid = value, False
        velocity = [g + 0.5 * v for g, v in zip(grad, velocity)]
        step = [-r * v for r, v in zip(rate, velocity)]
        yield [d - b for d, b in zip(step, back)], rate


TREES = [
    lambda: jnp.zeros(()),
    lambda: (jnp.zeros(2), None),
    lambda: {"a": jnp.zeros((2, 2)), "b": [jnp.zeros(()), jnp.zeros(1)]},
]


@slow
@pytest.mark.parametrize("name", CLASSIC)
@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(tree=st.sampled_from(TREES), seed=st.integers(0, 2**32), threshold=st.sampled_from([0, 0.3]))
def test_agrees_with_scalar_rule(name, tree, seed, threshold, x64):
    rng, params = np.random.default_rng(seed), tree()
    flat, unravel = ravel_pytree(params)
    grads = rng.normal(rng.normal(), 1, (25, flat.size)) * (rng.random((25, flat.size)) < 0.85)
    values = rng.integers(-3, 4, 25) - np.arange(25) // 2 + rng.choice([0, 5e-5], 25)  # with ties
    options = dict(
        learning_rate=rng.uniform(0.05, 0.2),
        eta_minus=rng.uniform(0.2, 0.9),
        eta_plus=rng.uniform(1.05, 1.6),
    )
    if "rprop" in name:
        options |= dict(min_step_size=0.01, max_step_size=0.4, grad_threshold=threshold)
    rule = adpbp if "adpbp" in name else full if "full" in name else elementwise
    optimizer = getattr(rpropx, name)(**options)
    state = optimizer.init(params)
    for grad, value, (move, size) in zip(
        grads, values, rule(name, options, grads.tolist(), values)
    ):
        updates, state = optimizer.update(unravel(grad), state, params, value=value)
        params = jax.tree.map(np.add, params, updates)
        np.testing.assert_allclose(flatten(updates), move, rtol=1e-10, atol=1e-12)
        np.testing.assert_allclose(flatten(rpropx.step_sizes(state)), size, rtol=1e-10)


def flatten(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
