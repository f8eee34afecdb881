"""`minibatch_rprop` at its defaults, in other units, from bad starts, and on losses that change."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import slow

import rpropx

pytestmark = slow

ROWS, BATCH, STEPS = 2000, 32, 3000
NOISE = np.random.default_rng(0).standard_normal((ROWS, 6)).astype("float32")


@functools.partial(jax.jit, static_argnums=0)
def trained(loss, params, data, steps=STEPS, factor=1.0, first=0, last=0):
    """The end of a run on `loss(params, rows)`, times `factor` from step `first` to `last`."""
    optimizer = rpropx.minibatch_rprop()

    def step(t, carry):
        params, state = carry
        rows = jax.random.choice(jax.random.key(t), data, (BATCH,))
        weight = jnp.where((first <= t) & (t < last), factor, 1)
        grads = jax.grad(lambda p: weight * loss(p, rows))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]


def network(unit=1.0):
    rng = np.random.default_rng(1)
    weights = unit * rng.normal(0, 0.5, (4, 24)), unit * rng.normal(0, 0.2, (24,))
    return jax.tree.map(jnp.float32, (*weights, np.zeros(24)))


def table(unit=1.0):
    """Rows of four inputs, a target with noise of variance 0.01, and the parameters' unit."""
    target = np.sin(2 * NOISE[:, 0]) * np.tanh(NOISE[:, 1] + NOISE[:, 2]) + 0.1 * NOISE[:, 4]
    return np.column_stack([NOISE[:, :4], target, np.full(ROWS, unit)]).astype("float32")


def error(params, rows):
    inner, outer, bias = (x / rows[0, 5] for x in params)
    return ((jnp.tanh(rows[:, :4] @ inner + bias) @ outer - rows[:, 4]) ** 2).mean()


@functools.cache
def undisturbed():
    params = trained(error, network(), table(), STEPS, 1.0, 0, 0)
    assert error(params, table()) < 0.05 * error(network(), table())
    return params, error(params, table())


@pytest.mark.parametrize("unit", [1e-8, 1e-3, 1e3])
def test_parameters_in_any_unit(unit):
    params = trained(error, network(unit), table(unit), STEPS, 1.0, 0, 0)
    assert error(params, table(unit)) < 2 * undisturbed()[1]


def error_of_relus(params, rows):
    inner, outer, bias = params
    return ((jax.nn.relu(rows[:, :4] @ inner + bias) @ outer - rows[:, 4]) ** 2).mean()


@pytest.mark.parametrize("unit", [1e-3, 1e-6])
def test_biases_do_not_swamp_tiny_inputs(unit):
    """Units that the biases have switched off, or on for every row, explain none of the target."""
    tiny = table() * np.float32([unit] * 4 + [1, 1])
    params = trained(error_of_relus, network(), tiny)
    assert error_of_relus(params, tiny) < 0.75 * tiny[:, 4].var()


def test_a_leaf_that_hardly_matters_does_not_hold_zeros_back():
    def loss(params, rows):
        weights, idle = params
        return ((rows[:, :4] @ weights - rows[:, 0]) ** 2).mean() + 1e-12 * (idle**2).sum()

    weights, _ = trained(loss, (jnp.zeros(4), jnp.ones((3, 3))), table(), 300)
    np.testing.assert_allclose(weights, [1, 0, 0, 0], atol=0.05)


@pytest.mark.parametrize(
    "factor, first, last",
    [(1e-5, 150, STEPS), (1e5, 150, STEPS), (1e8, 150, 170), (1e8, 0, 1)],
    ids=["scaled down", "scaled up", "a burst", "a first spike"],
)
def test_large_gradients_that_are_over_are_forgotten(factor, first, last):
    params = trained(error, network(), table(), STEPS, factor, first, last)
    assert error(params, table()) < 1.5 * undisturbed()[1]


@pytest.mark.parametrize("steps", [10, 30, 100])
def test_fine_tuning_keeps_what_was_learned(steps):
    params, before = undisturbed()
    assert error(trained(error, params, table(), steps, 1.0, 0, 0), table()) < 1.5 * before


def gaussian(params, rows):
    mean, log_scale = params
    return (((rows - mean) * jnp.exp(-log_scale)) ** 2 / 2 + log_scale).mean()


@pytest.mark.parametrize(
    "scales, first_log_scale",
    [([1e4] * 6, 0), ([1] * 6, -10), (np.logspace(-1, 4, 6), 0)],
    ids=["all weights must grow", "one coordinate is far off", "mixed scales"],
)
def test_a_start_with_huge_gradients_is_left(scales, first_log_scale):
    data = np.float32(scales) * NOISE
    first = jnp.zeros(6), jnp.zeros(6).at[0].set(first_log_scale)
    np.testing.assert_allclose(jnp.exp(trained(gaussian, first, data)[1]), data.std(0), rtol=0.1)


def test_weights_that_overshoot_an_exponential_come_back():
    rng, x = np.random.default_rng(0), NOISE
    truth = rng.normal(0, 0.3, 6)
    data = np.column_stack([x, rng.poisson(np.exp(x @ truth))]).astype("float32")

    def loss(w, rows):
        log_rates = rows[:, :6] @ w
        return (jnp.exp(log_rates) - rows[:, 6] * log_rates).mean()

    first = jnp.float32(rng.normal(0, 5, 6))
    assert loss(first, data) > 1e9
    np.testing.assert_allclose(trained(loss, first, data), truth, atol=0.08)
