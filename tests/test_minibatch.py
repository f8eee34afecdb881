"""What is particular to `minibatch_rprop`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import feed, slow

import rpropx


def fit(optimizer, x0, rows):
    def step(carry, row):
        x, state = carry
        update, state = optimizer.update((2 * (x - row)).astype(x.dtype), state, x)
        x = optax.apply_updates(x, update)
        return (x, state), x

    x0 = jnp.asarray(x0)
    return jax.lax.scan(step, (x0, optimizer.init(x0)), jnp.asarray(rows))[1]


@pytest.mark.parametrize("x0", [0.0, 5.0])
def test_finds_the_mean_and_not_the_median(x0):
    rows = np.random.default_rng(0).permuted(np.tile([0.0] * 9 + [10], (1000, 1)), axis=1).ravel()
    assert abs(fit(rpropx.minibatch_rprop(), x0, rows)[-1] - 1) < 0.02
    assert abs(fit(rpropx.irprop_minus(), x0, rows)[-1] - 1) > 0.5


@slow
def test_independent_draws_leave_no_bias():
    rows = 10.0 * (np.random.default_rng(0).random((10_000, 200)) < 0.1)
    ends = fit(rpropx.minibatch_rprop(), jnp.zeros(200), rows)[-1]
    assert abs(ends.mean() - 1) < 0.02 and ends.std() < 0.15


@slow
@pytest.mark.parametrize("goal", [1e-4, 1e4])
def test_far_from_the_first_step_size(goal):
    rows = goal * np.random.default_rng(0).normal(1, 0.1, 5000)
    np.testing.assert_allclose(fit(rpropx.minibatch_rprop(), 0.0, rows)[-1], goal, rtol=0.02)


def test_scale_of_the_gradient_drops_out():
    grads = np.float32(np.random.default_rng(0).normal(0.2, 1, (300, 3)))
    paths = [
        feed(rpropx.minibatch_rprop(), jnp.ones(3), grads * s)[1] for s in (1, 2.0**-90, 2.0**90)
    ]
    np.testing.assert_allclose(paths[1:], [paths[0]] * 2, atol=1e-4)


def test_nan_undoes_the_last_move_of_its_coordinate_once():
    grads = np.ones((12, 2), "float32")
    grads[10:, 0] = np.nan
    updates, _, states = feed(rpropx.minibatch_rprop(), jnp.zeros(2), grads)
    assert updates[10, 0] == -updates[9, 0] > 0 and updates[11, 0] == 0 and updates[11, 1] < 0
    np.testing.assert_allclose(states.step_sizes[-1], [0.015, 0.02], rtol=1e-6)
