"""`success` on random least-squares problems, judged by minima that SciPy finds in float64."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from support import slow

import rpropx
from benchmarks.random_least_squares import CLEARLY_ABOVE, draw, excess_over_rounding, loss

QUICK_COMPILE = True
OPTIMIZERS = {
    "default": None,
    "irprop_plus": rpropx.irprop_plus(),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
}


def outcomes(optimizer, size, dtype, count, seed, share_with_bounds=0.4):
    rng = np.random.default_rng([seed, size, np.dtype(dtype).itemsize])
    cases = [draw(rng, size, dtype, share_with_bounds) for _ in range(count)]

    def solve(case):
        args = case.matrix, case.target, case.offset
        options = dict(bounds=(case.lower, case.upper), max_steps=case.max_steps)
        return rpropx.minimize(loss, case.x0, args=args, optimizer=optimizer, **options)

    results = [solve(case) for case in cases]
    excess = [excess_over_rounding(c, np.asarray(r.params)) for c, r in zip(cases, results)]
    return np.array(excess), np.array([r.success for r in results]), results


@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        ("irprop_plus", 3, "float32"),
        pytest.param("adam", 4, "float32", marks=slow),
        pytest.param("lbfgs", 4, "float64", marks=slow),
        *(
            pytest.param("default", size, dtype, marks=slow)
            for size in (2, 8, 48)
            for dtype in ("float32", "float64")
        ),
    ],
)
def test_success_is_never_false_and_rarely_missing(name, size, dtype, configure):
    configure(jax_enable_x64=dtype == "float64")
    count = 300 if size < 10 else 120
    excess, success = outcomes(OPTIMIZERS[name], size, dtype, count=count, seed=0)[:2]
    has_reached = excess <= 1
    assert has_reached.sum() > 30 and (excess > CLEARLY_ABOVE).sum() > 10
    assert excess[success].max() < CLEARLY_ABOVE
    assert success[has_reached].mean() >= 0.98


@slow
def test_a_nearby_face_hides_no_valley_among_many_parameters(optimized):
    """A face that cuts a random direction short must not pass for the softest valley."""
    excess, success = outcomes(None, 48, "float32", count=400, seed=1, share_with_bounds=1)[:2]
    assert success.sum() > 100 and excess[success].max() < CLEARLY_ABOVE / 2


@slow
def test_a_long_crawl_among_faces_gets_no_success_by_luck(optimized):
    """Such a run is checked many times, and one check alone lets about 1 in 500 pass too soon."""
    rng, excesses = np.random.default_rng([0, 48]), []
    for _ in range(900):
        case = draw(rng, 48, "float32", share_with_bounds=1)
        args, bounds = (case.matrix, case.target, case.offset), (case.lower, case.upper)
        result = rpropx.minimize(loss, case.x0, args=args, bounds=bounds)
        if result.success:
            excesses.append(excess_over_rounding(case, np.asarray(result.params)))
    assert len(excesses) > 800 and (np.array(excesses) > CLEARLY_ABOVE).sum() <= 1


@slow
@pytest.mark.parametrize("size, rank", [(12, 5), (60, 20)])
def test_a_level_floor_that_runs_into_the_faces_is_a_minimum(size, rank):
    rng = np.random.default_rng(0)
    for upper, noise in itertools.product([1, 3, np.inf], [0, 0.1, 3] * 3):
        matrix = rng.standard_normal((2 * size, rank)) @ rng.standard_normal((rank, size))
        target = matrix @ rng.uniform(size=size) + noise * rng.standard_normal(2 * size)
        bounds = np.zeros(size), np.full(size, upper, float)
        x0 = rng.uniform(size=size)
        result = rpropx.minimize(loss, x0, args=(matrix, target, 0.0), bounds=bounds)
        assert result.success, (upper, noise)
        least = scipy.optimize.lsq_linear(matrix, target, bounds, "bvls").cost
        np.testing.assert_allclose(result.value, least, rtol=1e-3, atol=1e-6)


@slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_two_components_that_start_nearly_alike_are_told_apart(dtype, configure):
    """Where they coincide, the loss has a saddle with a level direction through it."""
    configure(jax_enable_x64=dtype == "float64")
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 30, dtype=dtype)
    target = 2 * np.exp(-t / 2) + np.exp(-3 * t)

    def two_decays(components):
        heights, rates = components.T
        return ((jnp.exp(-t[:, None] * rates) @ heights - target) ** 2).sum()

    eps, on_saddle = np.finfo(dtype).eps, 0
    for _ in range(300):
        spread = eps ** rng.uniform(0.55, 1) * rng.standard_normal((2, 2))
        x0 = (rng.uniform(0.7, 1.4, 2) * (1 + spread)).astype(dtype)
        result = rpropx.minimize(two_decays, x0, max_steps=2000)
        on_saddle += result.success and result.value > 1e-3
    assert on_saddle <= 2
