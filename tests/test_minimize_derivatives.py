"""The derivatives of a minimum, against closed forms and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import slow

import rpropx

QUICK_COMPILE = True
minimize = functools.partial(rpropx.minimize, optimizer=rpropx.irprop_plus())
RNG = np.random.default_rng(0)
# These eighths, and their products, are exact in either precision.
X = np.float32(RNG.integers(-12, 20, (30, 3)) / 8)
Y = np.float32(X @ [1, -2, 0.5] + RNG.integers(-12, 12, 30) / 8)


def ridge(w, penalty):
    return ((X @ w - Y) ** 2).sum() + penalty * w @ w


def differences(function, at, step=1e-4):
    """Central differences, with the derivative as the last axis."""
    columns = [(function(at + e) - function(at - e)) / (2 * step) for e in step * np.eye(len(at))]
    return np.stack(columns, axis=-1)


@slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.1)], ids=["default", "adam"])
def test_ridge_regression_has_its_closed_form(optimizer, x64):
    def exact(penalty):
        return jnp.linalg.solve(X.T @ X + penalty * jnp.eye(3), X.T @ Y)

    def solve(penalty):
        return minimize(ridge, np.zeros(3), args=(penalty,), optimizer=optimizer).params

    np.testing.assert_allclose(jax.jacrev(solve)(2.0), jax.jacrev(exact)(2.0), rtol=1e-6)


@slow
def test_the_second_derivative_follows_the_minimum(x64):
    def solve(a):
        return minimize(lambda x: jnp.exp(x) - a * x, 0.0).params

    np.testing.assert_allclose(jax.hessian(solve)(3.0), -1 / 9, rtol=1e-6)


@pytest.mark.parametrize("differentiate", [jax.jacrev, pytest.param(jax.jacfwd, marks=slow)])
def test_args_closures_bounds_and_frozen_entries_match_differences(differentiate, x64):
    def solve(settings):
        penalty, shift, lower, upper, start = settings

        def loss(w, penalty):
            return jnp.log(jnp.cosh(X @ w - Y - shift)).sum() + penalty * w @ w, w.prod() * shift

        options = dict(bounds=(lower, upper), frozen=np.array([False, False, True]), has_aux=True)
        result = minimize(loss, jnp.full(3, start), args=(penalty,), **options)
        outputs = jnp.hstack([result.params, result.value, result.aux, result.grad[:2]])
        return outputs, (outputs, result.on_bound)

    both = jax.jit(differentiate(solve, has_aux=True))
    for lower, upper, on_bound in [(-9, 9, [0, 0, 0]), (-1, 9, [0, 1, 0]), (-1, 0.4, [1, 1, 0])]:
        settings = np.array([0.7, 0.2, lower, upper, 0.3])
        jacobian, (_, active) = both(settings)
        assert active.tolist() == on_bound
        expected = differences(lambda settings: both(settings)[1][0], settings, step=1e-3)
        np.testing.assert_allclose(jacobian, expected, rtol=1e-3, atol=1e-3)


@slow
def test_a_bound_holds_what_has_ended_a_hair_from_it():
    def solve(lower, x0):
        def loss(x):
            return 1 + (x[0] + 1) ** 2 + (x[1] - x[0]) ** 2

        result = minimize(loss, x0, bounds=(lower, None), max_steps=0)
        return result.params, (result.success, result.on_bound)

    lower, x0 = np.array([0.0, -9.0]), np.array([3e-8, 0])
    jacobian, (success, on_bound) = jax.jacfwd(solve, has_aux=True)(lower, x0)
    assert success and on_bound.tolist() == [True, False]
    np.testing.assert_allclose(jacobian, [[1, 0], [1, 0]], atol=1e-5)


LOSSES = [
    lambda x, y, a: (x - a) ** 2 + (y - x) ** 2,
    lambda x, y, a: (x + y - a) ** 2 + 1,
    lambda x, y, a: (x * y - a) ** 2 + 1,
    lambda x, y, a: (x - a) ** 2 + 1,
    lambda x, y, a: (x - a) ** 2 + (y - a) ** 4 + 1,
    lambda x, y, a: (x - a) ** 2 + jnp.abs(y - a),
    lambda x, y, a: (x - a) ** 2 + y,
]


@slow
@pytest.mark.parametrize("wide", [False, True])
def test_a_failure_or_a_singular_hessian_gives_nan_in_its_own_run(wide, configure):
    configure(jax_enable_x64=wide)

    def solve(a, number):
        result = minimize(lambda p: jax.lax.switch(number, LOSSES, *p, a), jnp.array([0.4, 0.9]))
        return jnp.array([result.params[0], result.value]), result.success

    numbers = jnp.arange(len(LOSSES))
    batched = jax.vmap(jax.jacfwd(solve, has_aux=True), in_axes=(None, 0))
    derivatives, success = jax.jit(batched)(1.7, numbers)
    of_params, of_value = derivatives.T
    assert success.tolist() == [True] * 5 + [False] * 2
    np.testing.assert_allclose(of_params, [1] + [np.nan] * 6, rtol=1e-4)
    # The least loss has a derivative even where the parameters have none.
    np.testing.assert_allclose(of_value, [0] * 5 + [np.nan] * 2, atol=2e-3)


@slow
def test_many_parameters_need_no_matrix():
    signal = jnp.float32(np.random.default_rng(0).standard_normal(3000))

    scales = jnp.logspace(-1, 1, 3000)

    def solve(weight, anchor):
        def loss(x):
            return anchor * x.mean() ** 2 + (scales * (x - x.mean() - weight * signal) ** 2).mean()

        result = minimize(loss, jnp.zeros(3000))
        return result.params @ signal, (result.params @ signal, result.success)

    both = jax.jit(jax.grad(solve, has_aux=True))
    derivative, (value, success) = both(2.0, 0.1)
    assert success
    np.testing.assert_allclose(
        derivative, value / 2, rtol=1e-3
    )  # The minimum is linear in `weight`.
    derivative, (_, success) = both(2.0, 0.0)
    assert success and np.isnan(derivative)


@slow
def test_grad_outside_jit_with_integers_keys_and_complex_numbers():
    @jax.jit
    def solve(a, count, key):
        def loss(p):
            miss = p["z"] - a * count * (1 + 2j) - jax.random.normal(key)
            return (miss * miss.conj()).real + (p["r"] - a**2) ** 2, {"count": count}

        result = minimize(loss, {"z": 0j, "r": 0.0, "flag": True}, has_aux=True)
        return result.params["z"].imag + result.params["r"]

    np.testing.assert_allclose(jax.grad(solve)(1.5, 3, jax.random.key(0)), 6 + 3, rtol=1e-4)


@slow
def test_a_warm_start_and_a_repeated_gradient(compilations):
    def tuned(penalty, state):
        result = minimize(ridge, np.zeros(3), args=(penalty,), state=state)
        return (result.params**2).sum(), result.state

    state = minimize(ridge, np.zeros(3), args=(1.0,)).state
    for penalty in (2.0, 3.0, 4.0):
        compilations.clear()
        slope, state = jax.grad(tuned, has_aux=True)(penalty, state)
        inverse = np.linalg.inv(X.T @ X + penalty * np.eye(3))
        w = inverse @ X.T @ Y
        np.testing.assert_allclose(slope, -2 * w @ inverse @ w, rtol=2e-3)
    assert not compilations


@slow
def test_a_loss_with_only_a_reverse_derivative_still_runs_under_jit():
    @jax.custom_vjp
    def square(x):
        return x**2

    def on_host(x, cotangent):
        return (jax.pure_callback(lambda x: 2 * x, jax.typeof(x), x) * cotangent,)

    square.defvjp(lambda x: (x**2, x), on_host)
    result = jax.jit(lambda a: minimize(lambda x: square(x - a), 0.0))(2.0)
    assert result.success and abs(result.params - 2) < 1e-5
