"""`success` on random least-squares problems, judged by minima that SciPy finds in float64."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from support import slow

import rpropx

QUICK_COMPILE = True
# A `success` is false if the loss exceeds its minimum by so many times its rounding error.
CLEARLY_ABOVE = 100
OPTIMIZERS = {
    "default": None,
    "irprop_plus": rpropx.irprop_plus(),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
}


class Case(NamedTuple):
    matrix: np.ndarray
    target: np.ndarray
    offset: float
    x0: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    max_steps: int


def loss(x, matrix, target, offset):
    return (((matrix * x).sum(axis=1) - target) ** 2).sum() / 2 + offset


def quadratic(rng, rows, size):
    """A rotated and shifted bowl, whose Hessian has a condition number of up to 1e12."""
    left = np.linalg.qr(rng.standard_normal((rows, size)))[0]
    right = np.linalg.qr(rng.standard_normal((size, size)))[0]
    spread = rng.permutation(np.append([0, 1], rng.uniform(size=size - 2)))
    matrix = left * 10 ** (rng.uniform(0, 6) * spread + rng.uniform(-3, 1)) @ right
    centre = rng.standard_normal(size) * 10 ** rng.uniform(-1, 2)
    return matrix, matrix @ centre, centre


def regression(rng, rows, size):
    """Noisy data on an intercept and uncentred columns, each in its own units."""
    means = 10 ** rng.uniform(0, 3.5, size) * (rng.uniform(size=size) < 0.6)
    units = 10 ** rng.uniform(-2, 2, size)
    matrix = (means + rng.standard_normal((rows, size))) * units
    matrix[:, 0] = 1
    weights = rng.standard_normal(size) / units
    return matrix, matrix @ weights + rng.standard_normal(rows) * 10 ** rng.uniform(-2, 1), weights


def draw(rng, size, dtype, share_with_bounds):
    matrix, target, centre = rng.choice([quadratic, regression])(rng, 2 * size + 4, size)
    is_bounded = (rng.uniform() < share_with_bounds) & (rng.uniform(size=(2, size)) < 0.6)
    lower = centre + np.abs(centre) * rng.uniform(-1.5, 0.5, size)
    upper = lower + np.abs(centre) * rng.uniform(0.2, 3, size)
    lower, upper = np.where(is_bounded, [lower, upper], [[-np.inf], [np.inf]])
    offset = rng.choice([0, 0, 10 ** rng.uniform(-3, 3)])
    x0 = rng.choice([0, 1]) * rng.standard_normal(size)
    arrays = (np.asarray(a, dtype) for a in (matrix, target, offset, x0, lower, upper))
    return Case(*arrays, max_steps=np.int32(10 ** rng.uniform(0.5, 3.5)))


def excess_over_rounding(case, x):
    """How far the loss at `x` is above its minimum, in units of its rounding error there."""
    eps = np.finfo(x.dtype).eps
    matrix, target, x = (np.asarray(a, np.longdouble) for a in (case.matrix, case.target, x))
    residuals, norms = matrix @ x - target, np.linalg.norm(matrix, axis=0)
    # Solving for the correction to `x` keeps the reference more precise than `x` itself.
    size = np.linalg.norm(residuals) or 1
    box = [np.float64((side - x) * norms / size) for side in (case.lower, case.upper)]
    scaled = np.float64(matrix / norms), np.float64(-residuals / size)
    step = scipy.optimize.lsq_linear(*scaled, box, "bvls", tol=1e-15).x * size / norms
    change = matrix @ step
    errors = eps * (np.abs(matrix) @ np.abs(x) + np.abs(target))
    rounding = eps * (residuals @ residuals / 2 + case.offset)
    rounding += np.linalg.norm(residuals * errors) + errors @ errors
    return float(-(residuals @ change + change @ change / 2) / rounding)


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
