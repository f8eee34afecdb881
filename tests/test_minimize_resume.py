"""`state=`: slices of one run, and warm starts on a loss that has changed."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import slow

import rpropx
from rpropx import Status, minimize

QUICK_COMPILE = True
CLASSIC = rpropx.irprop_plus()
OPTIMIZERS = [
    pytest.param(None, id="default", marks=slow),
    pytest.param(CLASSIC, id="irprop_plus"),
    pytest.param(optax.adam(0.05), id="adam", marks=slow),
]


def loss(x, a, kink, stiffness):
    smooth = (a - x[0]) ** 2 + stiffness * (x[1] - x[0] ** 2) ** 2
    return smooth + kink * jnp.abs(x - jnp.array([0.3, 0.2])).sum()


def in_slices(length, **options):
    results = [minimize(loss, jnp.zeros(2), max_steps=length, **options)]
    while results[-1].status == Status.STEP_LIMIT and len(results) * length < 10_000:
        state = results[-1].state
        results.append(minimize(loss, jnp.zeros(2), max_steps=length, state=state, **options))
    return results


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("length", [1, 7, 100])
@pytest.mark.parametrize(("kink", "status"), [(9.0, Status.NO_PROGRESS), (0.0, Status.CONVERGED)])
def test_slices_take_the_steps_of_one_call_and_stop_with_it(optimizer, length, kink, status):
    options = dict(args=(1.0, kink, 1.0), optimizer=optimizer)
    whole, slices = minimize(loss, jnp.zeros(2), **options), in_slices(length, **options)
    assert whole.status == slices[-1].status == status
    assert sum(result.steps for result in slices) == whole.steps
    for name in ("opt_state", "current", "best"):
        chex.assert_trees_all_equal(getattr(slices[-1].state, name), getattr(whole.state, name))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_finished_run_stays_finished(optimizer):
    options = dict(args=(1.3, 0.0, 1.0), optimizer=optimizer)
    first = minimize(loss, jnp.zeros(2), **options)
    again = minimize(loss, first.params, state=first.state, **options)
    assert first.success and again.success and again.steps == 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("a", "stiffness"), [(1.001, 100.0), (2.0, 1.0)])
def test_other_args_make_a_warm_start(optimizer, a, stiffness):
    old = minimize(loss, jnp.zeros(2), args=(1.0, 0.0, stiffness), optimizer=optimizer)
    options = dict(args=(a, 0.0, stiffness), optimizer=optimizer)
    warm = minimize(loss, old.params, state=old.state, **options)
    assert old.success and warm.success
    np.testing.assert_allclose(warm.params, [a, a * a], rtol=1e-4)
    assert warm.steps <= minimize(loss, old.params, **options).steps


@pytest.mark.parametrize("optimizer", [OPTIMIZERS[0], pytest.param(CLASSIC, marks=slow)])
def test_a_line_whose_slope_changes(optimizer):
    x = jnp.linspace(0, 1, 20)

    def squares(p, y):
        return ((p[0] * x + p[1] - y) ** 2).mean()

    old = minimize(squares, jnp.zeros(2), args=(3 * x + 1,), optimizer=optimizer)
    options = dict(args=(4 * x + 1,), optimizer=optimizer)
    warm = minimize(squares, old.params, state=old.state, **options)
    assert old.success and warm.success
    np.testing.assert_allclose(warm.params, [4, 1], rtol=1e-4)
    assert warm.steps <= minimize(squares, old.params, **options).steps


@slow
def test_slices_under_jit_equal_one_call():
    @jax.jit
    def go_on(state, max_steps):
        options = dict(args=(1.0, 0.0, 1.0), optimizer=CLASSIC, max_steps=max_steps)
        return minimize(loss, jnp.zeros(2), state=state, **options)

    start = minimize(loss, jnp.zeros(2), args=(1.0, 0.0, 1.0), optimizer=CLASSIC, max_steps=0).state
    whole, rest = go_on(start, 30), go_on(go_on(start, 12).state, 18)
    assert (whole.steps, rest.steps) == (30, 18)
    chex.assert_trees_all_equal(rest.state.opt_state, whole.state.opt_state)


@slow
def test_a_schedule_goes_on_when_the_data_change_between_slices():
    state, optimizer = None, optax.adam(optax.linear_schedule(0.1, 0.01, 100))
    for a in (1.0, 1.1, 1.2):
        options = dict(args=(a, 0.0, 1.0), optimizer=optimizer, max_steps=5, state=state)
        state = minimize(loss, jnp.zeros(2), **options).state
    assert state.opt_state[0].count == 15
