"""`callback` and `validate`."""

import functools

import chex
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from formats import FORMATS
from support import slow

import rpropx
from rpropx import Status

QUICK_COMPILE = True
SGD = optax.sgd(0.05)


def loss(x):
    """Each step from 0 covers a tenth of what is left of the way to 1."""
    return (x - 1) ** 2, {"x": x, "vector": jnp.ones(2)}


def after(steps):
    return 1 - 0.9**steps


def distance(centre, x):
    return (x - centre) ** 2


def fit(centre=5.0, **options):
    """One program serves all runs. `validate` is lowest at `centre`."""
    defaults = dict(check_every=2, patience=3, callback=lambda _: False, history=True)
    validate = jax.tree_util.Partial(distance, centre)
    options = dict(optimizer=SGD, has_aux=True, validate=validate) | defaults | options
    return rpropx.minimize(loss, 0.0, **options)


def test_validate_stops_the_run_and_returns_its_lowest_point():
    result = fit(after(6))
    assert (result.status, result.success, result.steps) == (Status.STOPPED, False, 12)
    np.testing.assert_allclose(result.params, after(6), rtol=1e-6)
    assert result.aux["x"] == result.params and result.grad == 2 * (result.params - 1)
    assert result.value == result.history.value[6] and "`validate`" in result.message

    expected = np.where(np.arange(13) % 2, np.nan, (after(np.arange(13)) - after(6)) ** 2)
    np.testing.assert_allclose(result.history.validation, expected, atol=1e-6)
    np.testing.assert_array_equal(result.history.aux["x"], result.history.params[:, 0])
    assert result.history.aux["vector"] is None


def test_the_start_and_the_end_count():
    assert fit(-1.0).params == 0
    np.testing.assert_allclose(fit(max_steps=5).params, after(5), rtol=1e-6)


def test_success_is_only_for_the_point_that_is_returned():
    at_minimum, earlier = fit(patience=1000), fit(after(6), patience=1000)
    assert at_minimum.success and at_minimum.status == Status.CONVERGED
    assert not earlier.success and earlier.status == Status.STOPPED
    assert earlier.steps == at_minimum.steps and earlier.params < 0.5


def test_a_validation_loss_of_nan_stops_the_run():
    result = fit(np.nan)
    assert result.status == Status.STOPPED and result.params == result.state.best


@pytest.mark.parametrize("length", [1, 5])
def test_slices_validate_as_one_call_does(length):
    whole, slices = fit(after(6.8)), [fit(after(6.8), max_steps=length)]
    while slices[-1].status == Status.STEP_LIMIT:
        slices.append(fit(after(6.8), max_steps=length, state=slices[-1].state))
    assert sum(result.steps for result in slices) == whole.steps
    chex.assert_trees_all_equal(slices[-1].state.validated, whole.state.validated)
    assert (slices[-1].params, slices[-1].value) == (whole.params, whole.value)


def test_another_validation_loss_starts_the_count_anew():
    result = fit(after(20), state=fit(after(6)).state)
    np.testing.assert_allclose(result.params, after(20), rtol=1e-6)


def test_a_callback_sees_the_run_so_far_and_stops_it():
    seen = []

    def callback(result):
        seen.append(result)
        return result.params > 0.6

    result = fit(callback=callback, check_every=3)
    assert [r.steps for r in seen] == [3, 6, 9] and result.status == Status.STOPPED
    assert [len(r.history.value) for r in seen] == [4, 7, 10]
    np.testing.assert_allclose([r.params for r in seen], after(np.array([3, 6, 9])), rtol=1e-6)
    assert result.params == seen[-1].params and not result.success
    assert seen[0].status == Status.STEP_LIMIT and seen[0].message


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_from_a_callback_goes_on_as_the_run_does(name):
    seen = []
    whole = fit(after(6), callback=seen.append)
    assert [r.steps for r in seen] == [2, 4, 6, 8, 10, 12]
    state = rpropx.upgrade(FORMATS[name](seen[3].state), SGD.init(0.0))
    rest = fit(after(6), state=state)
    assert (rest.steps, rest.params, rest.state.current) == (4, whole.params, whole.state.current)


@slow
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "lbfgs"])
def test_a_callback_changes_no_step(optimizer):
    def run(**options):
        options |= dict(optimizer=optimizer, bounds=(None, 0.8))
        return rpropx.minimize(
            lambda x: jnp.cosh(x - jnp.arange(3) / 2).sum(), np.zeros(3), **options
        )

    seen = []
    watched, whole = run(callback=seen.append, check_every=1), run(callback=lambda _: None)
    assert watched.success and [r.steps for r in seen] == list(range(1, int(whole.steps) + 1))
    chex.assert_trees_all_equal(watched.state, whole.state)


@slow
def test_what_a_callback_changes_is_seen_by_the_next_call():
    settings = {"centre": 1}

    def solve():
        options = dict(optimizer=SGD, callback=lambda _: settings.update(centre=2))
        return rpropx.minimize(lambda x: (x - settings["centre"]) ** 2, 0.0, **options).params

    np.testing.assert_allclose([solve(), solve()], [1, 2], rtol=1e-5)


@slow
def test_validate_under_vmap_and_in_slices():
    @jax.vmap
    def run(centre):
        first = fit(centre, callback=None, max_steps=7)
        return fit(centre, callback=None, max_steps=30, state=first.state)

    centres = jnp.array([after(6), after(10), 5])
    results = run(centres)
    assert results.message == "1 STEP_LIMIT, 2 STOPPED" and results.steps.tolist() == [5, 9, 30]
    np.testing.assert_allclose(results.params, [after(6), after(10), after(37)], rtol=1e-6)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, functools.partial(jax.vmap, axis_size=1)])
def test_a_callback_under_a_trace(transform):
    def solve(centre):
        return rpropx.minimize(lambda x: (x - centre[0]) ** 2, 0.0, optimizer=SGD, callback=print)

    with pytest.raises(TypeError, match="`callback` runs in Python"):
        transform(solve)(jnp.ones((1,) if transform in (jax.jit, jax.grad) else (1, 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(callback=True), "`callback` must be a function"),
        (dict(validate=0.2), "`validate` must be a function"),
        (dict(validate=lambda x: jnp.ones(2)), "`validate` must return a real scalar"),
        (dict(check_every=0), "`check_every`"),
        (dict(patience=0.5), "`patience`"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_the_plot_has_the_validation_loss_and_the_aux():
    result = fit(after(6))
    ax = rpropx.plot.losses({("sgd", 1): result}, aux=True)
    plt.close("all")
    _, validation, aux = ax.lines
    assert [line.get_label() for line in ax.lines[1:]] == [
        "('sgd', 1): validation",
        "('sgd', 1): x",
    ]
    np.testing.assert_array_equal(validation.get_xdata(), np.arange(0, 13, 2))
    np.testing.assert_array_equal(validation.get_ydata(), result.history.validation[::2])
    np.testing.assert_array_equal(aux.get_ydata(), result.history.aux["x"])
