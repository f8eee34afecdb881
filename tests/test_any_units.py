"""`accelerated_rprop` fits curves in raw units, and stays off their plateaus.

SciPy's Levenberg–Marquardt, started at the truth, gives the minimum to reach.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import least_squares
from sklearn.datasets import load_breast_cancer, load_digits
from support import ACCELERATED, each, rosenbrock, slow, train

import rpropx

QUICK_COMPILE = True


class Curve(NamedTuple):
    model: Callable
    inputs: Any
    truth: list
    start: list
    noise: float
    spread: float = 0.0  # the share by which the starts differ
    dtype: str = "float32"
    settings: dict = {}  # noqa: RUF012
    local_minima: int = 0  # the most draws that may end in one


def smile(p, strike):
    a, rho, nu = p
    z = nu * (0.035 - strike) / a
    level = a * z / jnp.log((jnp.sqrt(1 - 2 * rho * z + z**2) + z - rho) / (1 - rho))
    return level * (1 + (2 - 3 * rho**2) * nu**2 / 24)


def line(p, wavelength):
    return p[0] * jnp.exp(-(((wavelength - p[1]) / p[2]) ** 2) / 2) + p[3]


def growth(p, t):
    return p[0] * jax.nn.sigmoid(p[1] * (t - p[2]))


def decay(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


def parabola(p, t):
    return p[0] + p[1] * t + p[2] * t**2


def peaks(p, x):
    heights, places, widths = p[:3, None], p[3:6, None], p[6:, None]
    return (heights / (1 + ((x - places) / widths) ** 2)).sum(axis=0)


LINE = Curve(
    line, np.linspace(640e-9, 670e-9, 100), [1e3, 656e-9, 2e-9, 10], [800, 655e-9, 3e-9, 5], 3
)
CURVES = {
    "growth": Curve(growth, np.linspace(0, 100, 101), [500, 0.15, 50], [1, 1, 1], 5),
    "growth, few points": Curve(growth, np.linspace(0, 100, 50), [500, 0.15, 50], [1, 1, 1], 5),
    "growth, float64": Curve(
        growth, np.linspace(0, 100, 200), [500, 0.15, 50], [1, 1, 1], 5, dtype="float64"
    ),
    "Arrhenius": Curve(
        lambda p, kelvin: p[0] * jnp.exp(-p[1] / (8.314 * kelvin)),
        np.linspace(300, 400, 20),
        [1e10, 7e4],
        [1e10, 7e4],
        0.01,
        0.3,
        "float64",
    ),
    "diode": Curve(
        lambda p, volts: p[0] * jnp.exp(volts / (0.02585 * p[1])),
        np.linspace(0.3, 0.7, 20),
        [1e-12, 1.3],
        [1e-12, 1.3],
        1e-6,
        0.3,
        "float64",
    ),
    "line": LINE,
    "line, with a rate": LINE._replace(settings={"learning_rate": 1e-3 * np.array(LINE.start)}),
    "smile": Curve(
        smile,
        np.linspace(0.012, 0.062, 11),
        [0.008, -0.3, 0.6],
        [0.02, 0, 0.1],
        1e-5,
        0.1,
        settings={"bounds": (np.array([1e-4, -0.99, 1e-3]), np.array([1, 0.99, 5]))},
    ),
    # These parameters matter on a far finer scale than their magnitudes.
    "a frequency": Curve(
        lambda p, t: p[0] * jnp.sin(p[1] * t + p[2]) + p[3],
        np.linspace(0, 20, 200),
        [3, 5, 0.5, 10],
        [1, 5, 0, 2],
        0.3,
        0.01,
    ),
    "a year": Curve(
        lambda p, year: p[0] * jnp.tanh((year - p[1]) / p[2]) + p[3],
        np.linspace(1990, 2025, 100),
        [3, 2008, 2, 100],
        [1, 2008, 3, 105],
        0.2,
        0.002,
    ),
    "peaks": Curve(
        peaks,
        np.linspace(480, 620, 200),
        [3000, 600, 4500, 515, 550, 585, 3, 5, 2.5],
        [1000, 1000, 1000, 515, 550, 585, 4, 4, 4],
        10,
        0.003,
        local_minima=4,  # The weakest peak is lost in a few percent of the draws.
    ),
    "decay from zeros": Curve(decay, np.linspace(0, 4, 30), [3, 1.3, 0.5], [0, 0, 0], 0.02),
    "decay from near 0": Curve(
        decay, np.linspace(0, 4, 30), [3, 1.3, 0.5], [1, 1e-9, 1e-9], 0.02, 0.3
    ),
    "parabola from near 0": Curve(
        parabola, np.linspace(0, 100, 30), [30, -2, 0.04], [1e-20, 1, 1], 1, 0.3
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "growth" else slow) for name in CURVES]
)
def test_every_draw_of_a_curve_is_fitted(name, configure):
    curve, rng, draws = CURVES[name], np.random.default_rng(0), 40
    truth = np.array(curve.truth, float)
    starts = curve.start * (1 + curve.spread * rng.uniform(-1, 1, (draws, len(truth))))
    configure(jax_enable_x64=True)
    predict = jax.jit(lambda shares: curve.model(shares * truth, curve.inputs))
    exact = predict(np.ones_like(truth))
    data = exact + curve.noise * rng.standard_normal((draws, len(exact)))
    lowest = [
        2
        * least_squares(
            lambda s, y=y: np.asarray(predict(s)) - y, np.ones_like(truth), method="lm"
        ).cost
        for y in np.asarray(data)
    ]
    inputs, data = np.array(curve.inputs, curve.dtype), np.array(data, curve.dtype)
    configure(jax_enable_x64=curve.dtype == "float64")

    def fit(start, y):
        def loss(p):
            return ((curve.model(p, inputs) - y) ** 2).sum()

        state = train(rpropx.accelerated_rprop(**curve.settings), loss, start, 600)[1]
        return loss(state.origins)

    is_fitted = jax.jit(jax.vmap(fit))(starts, data) < 1.01 * np.array(lowest)
    assert is_fitted.sum() >= draws - curve.local_minima


def test_other_units_change_no_step(x64):
    """Powers of two rescale without rounding. The starts have zeros, with and without a slope."""
    starts = np.array([[-1.2, 1, 0.5, 2], [0, 1e-9, 3, 1], [0, 0, 0, 0], [2, 0, 0, 0]])
    units = 2.0 ** np.array([[0, 0, 0, 0], [-27, 27, 3, -11]])

    def path(start, unit):
        optimizer = rpropx.accelerated_rprop()
        return train(optimizer, lambda x: rosenbrock(x / unit), start * unit, 200)[2] / unit

    plain, rescaled = jax.jit(jax.vmap(jax.vmap(path, (0, None)), (None, 0)))(starts, units)
    np.testing.assert_allclose(rescaled[:, :25], plain[:, :25], rtol=1e-6, atol=1e-12)
    assert all(rosenbrock(x) < 1e-12 or abs(rosenbrock(x) - 3.7014) < 1e-3 for x in rescaled[:, -1])


@each(ACCELERATED, quick=())
@pytest.mark.parametrize("size", [1, 150])
def test_learning_rate_bounds_each_first_step(make, size):
    rates = {"big": 10.0, "tiny": 1e-11}
    params = {"big": jnp.zeros(size), "tiny": jnp.zeros(())}
    grads = {"big": jnp.full(size, 1e-3), "tiny": jnp.array(1e12)}
    updates, _ = make(rates).update(grads, make(rates).init(params), params, value=1.0)
    for name, rate in rates.items():
        assert (-1.00001 * rate <= updates[name]).all() and (updates[name] < 0).all()


@slow
def test_does_not_leap_from_one_plateau_to_the_other():
    def solve(start):
        optimizer = rpropx.accelerated_rprop()
        return train(optimizer, lambda x: (jax.nn.sigmoid(x) - 0.9) ** 2, start, 100)[1].origins

    np.testing.assert_allclose(jax.vmap(solve)(-jnp.arange(5.0, 71)), np.log(9), atol=1e-4)


@slow
@each(ACCELERATED)
def test_never_gives_up_a_lower_point_of_an_unchanged_loss(make):
    """The loss has hills, steps that the gradient does not see, and a cliff."""

    def loss(x):
        hills = (x**2 + 3 * jnp.sin(5 * x)).sum()
        return hills + jnp.floor(x[1]) + jnp.where(x[0] < 2, 100, 0)

    def accepted_losses(start):
        optimizer = make()

        def step(carry, _):
            x, state = carry
            value, grad = jax.value_and_grad(loss)(x)
            update, state = optimizer.update(grad, state, x, value=value)
            return (x + update, state), loss(state.origins)

        return jax.lax.scan(step, (start, optimizer.init(start)), length=300)[1]

    losses = jax.vmap(accepted_losses)(np.random.default_rng(0).uniform(2, 9, (30, 2)))
    assert (losses[:, -1] < losses[:, 0]).all()
    assert (losses - np.minimum.accumulate(losses, axis=1)).max() < 0.01


@slow
def test_parameters_that_the_loss_ignores_stay_as_they_are():
    x0 = jnp.array([-1.2, 1, 7, 0, 1e-9])
    x = train(rpropx.accelerated_rprop(), lambda x: 5 + rosenbrock(x[:2]), x0, 3000)[0]
    np.testing.assert_allclose(x[:2], 1, atol=1e-3)
    np.testing.assert_array_equal(x[2:], x0[2:])


@slow
def test_a_large_regression_in_raw_units():
    """Without a dense model, and with features whose scales are up to 1e12 apart."""
    rng, size = np.random.default_rng(0), 400
    x = np.float32(rng.standard_normal((3 * size, size)))
    y = np.float32(x @ rng.standard_normal(size) + rng.standard_normal(3 * size))
    lowest = ((x @ np.linalg.lstsq(x, y)[0] - y) ** 2).mean()
    scales = [10 ** rng.uniform(-decades, decades, size) for decades in (0, 1, 2, 6)]
    scales += [np.r_[1e9, np.ones(size - 1)], np.r_[np.full(60, 1e-5), np.ones(size - 60)]]

    def fit(scale):
        def loss(w):
            return ((x @ (w * scale) - y) ** 2).mean()

        optimizer = rpropx.accelerated_rprop(dense=False)
        return loss(train(optimizer, loss, jnp.zeros(size), 150)[1].origins)

    np.testing.assert_array_less(jax.lax.map(fit, np.float32(scales)), 1.01 * lowest)


@slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_means_and_deviations_of_raw_columns(dtype, configure):
    """The deviations range from 0.003 to 570, and all start at 1."""
    configure(jax_enable_x64=dtype == "float64")
    data = load_breast_cancer().data
    means, deviations = data.mean(axis=0), data.std(axis=0)

    def loss(p):
        squares = (p["means"] - means) ** 2 + deviations**2
        return (p["logs"] + squares * jnp.exp(-2 * p["logs"]) / 2).sum()

    def fitted_logs(row):
        start = {"means": row, "logs": jnp.zeros_like(row)}
        return train(rpropx.accelerated_rprop(), loss, start, 1500)[1].origins["logs"]

    assert np.abs(jax.lax.map(fitted_logs, data[:16]) - np.log(deviations)).max() < 0.02


@slow
@pytest.mark.parametrize("size", [16, 100])
def test_straight_slopes_that_end_at_steep_penalties(size):
    """Each step grows until it meets its penalty, and they all meet theirs at different times."""
    rng = np.random.default_rng(0)
    first_heights = 10 ** rng.uniform(0.5, 2, (10, size))
    units = 10 ** rng.uniform(-3, 2, (10, size))

    def fitted_heights(first_heights, units):
        def heights(x):
            return first_heights + (x - 1) / units

        def loss(x):
            return (heights(x) + jax.nn.relu(1 - heights(x)) ** 4).sum()

        return heights(train(rpropx.accelerated_rprop(), loss, jnp.ones(size), 800)[1].origins)

    fitted = jax.jit(jax.vmap(fitted_heights))(first_heights, units)
    np.testing.assert_allclose(fitted, 1 - 4 ** (-1 / 3), atol=0.01)


@slow
@each(ACCELERATED)
def test_a_start_that_is_near_zero_by_chance(make, x64):
    def loss(x):
        return ((jnp.cumsum(x) - jnp.array([1, -2, 3, 0.5])) ** 2).sum()

    starts = np.array([[first, 1, 2, -1] for first in (1e-6, 1e-16, 1e-30, 1e-100)])
    ends = jax.vmap(lambda start: train(make(), loss, start, 150)[1].origins)(starts)
    np.testing.assert_allclose(ends, [[1, -3, 5, -2.5]] * 4, atol=1e-6)


@slow
@pytest.mark.parametrize("start", [0, 1], ids=["zeros", "random"])
def test_many_parameters_share_a_unit_only_if_they_are_alike(start, x64):
    """With a unit for each, chance would make this round bowl take about a step per parameter."""
    rng, size = np.random.default_rng(0), 80
    x = rng.standard_normal((10 * size, size))
    y, start = x @ rng.standard_normal(size), start * rng.standard_normal(size)

    @jax.jit
    def steps_needed(units):
        def loss(w):
            return ((x @ (w / units) - y) ** 2).mean()

        path = train(rpropx.accelerated_rprop(), loss, start * units, 400)[2]
        return jnp.sum(jax.lax.cummin(jax.vmap(loss)(path)) > 1e-10)

    assert steps_needed(np.ones(size)) == steps_needed(np.full(size, 2.0**-30)) < 40
    assert steps_needed(10 ** rng.uniform(-8, 8, size)) < 400


@slow
def test_a_symmetric_network_is_not_taken_for_uneven():
    """On an odd function, the derivatives of biases that start at 0 are only rounding errors."""
    rng, x = np.random.default_rng(0), jnp.linspace(-2, 2, 101)[:, None]
    weights = [rng.standard_normal((a, b)) / a**0.5 for a, b in [(1, 16), (16, 16), (16, 1)]]

    def loss(p):
        hidden = jnp.tanh(jnp.tanh(x @ p[0] + p[3]) @ p[1] + p[4])
        return ((hidden @ p[2] - jnp.sin(3 * x)) ** 2).mean()

    params = [*weights, jnp.zeros(16), jnp.zeros(16)]
    assert not train(rpropx.accelerated_rprop(dense=False), loss, params, 10)[1].limited.is_uneven


@slow
@pytest.mark.parametrize("dense", [None, False])
def test_rounding_does_not_carry_off_a_direction_that_the_loss_ignores(dense):
    """A softmax ignores a shift of all its biases, but float32 gives that a steady derivative."""
    x, labels = load_digits(return_X_y=True)

    def loss(p):
        errors = optax.softmax_cross_entropy_with_integer_labels(x @ p["w"] + p["b"], labels)
        return errors.mean() + 1e-3 * (p["w"] ** 2).sum()

    start = {"w": jnp.zeros((64, 10)), "b": jnp.zeros(10)}
    params = train(rpropx.accelerated_rprop(dense=dense), loss, start, 600)[1].origins
    assert abs(params["b"].mean()) < 1
