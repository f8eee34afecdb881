"""`success` on the losses that have fooled it, and the prompt stop on those that deserve it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import rosenbrock, slow

import rpropx
from rpropx import Status, minimize

QUICK_COMPILE = True
CLASSIC = rpropx.irprop_plus()
DEFAULT_AND_CLASSIC = [
    pytest.param(None, id="default", marks=slow),
    pytest.param(CLASSIC, id="irprop_plus"),
]
BOTH_WIDTHS = [pytest.param(False, id="float32"), pytest.param(True, id="float64", marks=slow)]

# For each loss of two coordinates: the loss, the start, and the least loss if there is a minimum.
MINIMA = {
    "saddle": (lambda x, y: x**2 + (y**2 - 1) ** 2, (0, 0), 0),
    "maximum": (lambda x, y: jnp.cos(x) + jnp.cos(y), (0, 0), -2),
    "zero factorization": (lambda x, y: (x * y - 3) ** 2, (0, 0), 0),
    "saddle off the axes": (lambda x, y: y**2 + x * y + x**4 / 8, (0, 0), -1 / 8),
    "shallow saddle": (lambda x, y: 1 + (x - y) ** 2 - x**2 / 50 + y**4, (0, 0), 1 - 1 / 49**2 / 4),
    "inflection": (lambda x, y: x**3 + x**4 + y**2, (0, 0), -27 / 256),
    "start at the minimum": (lambda x, y: x**2 + y**4, (0, 0), 0),
    "no response to rounding": (
        lambda x, y: (jnp.exp(x) - 1) ** 2 + (jnp.exp(y) - 1) ** 2,
        (0, 0),
        0,
    ),
    "only the sum matters": (lambda x, y: (x + y - 1.7) ** 2 + 1, (0.3, 5), 1),
    "only the product matters": (lambda x, y: (x * y - 1.7) ** 2 + 1, (0.3, 2), 1),
    "a circle of minima": (lambda x, y: (x**2 + y**2 - 1.7) ** 2, (0.3, 2), 0),
    "an unused parameter": (lambda x, y: (x - 1.7) ** 2, (0.3, 2), 0),
    "raw units": (lambda x, y: (x / 3e9 - 1) ** 2 + (y / 2e-9 - 1) ** 2 + 1, (0, 1), 1),
    "cancellation": (lambda x, y: (1e4 + (x - 1.3) ** 2 + (y - x) ** 2) - 1e4, (0, 0), 0),
}
NO_MINIMA = {
    "straight valley": (lambda x, y: (x - y) ** 2 + x + y, (0, 0), None),
    "curved valley": (lambda x, y: (y - x**2) ** 2 - x, (0, 0), None),
    "hyperbola": (lambda x, y: x * y, (0, 0), None),
    "monkey saddle": (lambda x, y: x**3 - 3 * x * y**2, (0, 0), None),
    "kinked valley": (lambda x, y: 10 * jnp.abs(x - y) + (x + y) / 100, (1, 0), None),
    "a jump": (lambda x, y: jnp.where(x > 0.3, x**2, 10) + y**2, (1, 1), None),
}
FLAT = {
    "underflow": (lambda x, y: -jnp.exp(-((x - 40) ** 2) - (y - 40) ** 2), (0, 0), None),
    "constant": (lambda x, y: 0 * x + 3, (1, 1), None),
    "saturated in one": (lambda x, y: (x - 1) ** 2 + 1 - jnp.tanh(y), (0, 30), None),
}
SURFACES = MINIMA | NO_MINIMA | FLAT


def any_surface(point, number):
    """One program serves all of `SURFACES`."""
    return jax.lax.switch(number, [surface for surface, _, _ in SURFACES.values()], *point)


def on_surface(name, **options):
    number = np.int32(list(SURFACES).index(name))
    return minimize(any_surface, np.array(SURFACES[name][1]), args=(number,), **options)


@pytest.fixture(params=BOTH_WIDTHS)
def any_width(request, configure):
    configure(jax_enable_x64=request.param)


@pytest.mark.parametrize("name", MINIMA)
@pytest.mark.parametrize("optimizer", DEFAULT_AND_CLASSIC)
def test_reaches_a_minimum_and_says_so(name, optimizer, any_width):
    result = on_surface(name, optimizer=optimizer)
    assert result.success and result.status == Status.CONVERGED, result
    np.testing.assert_allclose(result.value, MINIMA[name][2], atol=1e-5)
    assert result.steps < 500


@pytest.mark.parametrize("name", NO_MINIMA)
@pytest.mark.parametrize("optimizer", DEFAULT_AND_CLASSIC)
def test_no_success_without_a_minimum(name, optimizer, any_width):
    for max_steps in (0, 3, 30, 10_000):
        result = on_surface(name, optimizer=optimizer, max_steps=max_steps)
        assert not result.success, result
        assert ("float64" in result.message) <= (result.value.dtype == "float32")


def test_no_success_far_down_a_curved_valley():
    """Here float32 can hardly follow the floor, whose slope over a probe is that of the noise."""
    number = np.int32(list(SURFACES).index("curved valley"))
    for x in np.geomspace(200, 3000, 60, dtype="float32"):
        options = dict(args=(number,), optimizer=CLASSIC, max_steps=0)
        assert not minimize(any_surface, np.array([x, x * x]), **options).success, x


@slow
def test_success_on_a_curved_surface_of_minima(any_width):
    def sphere(x):
        return ((x**2).sum() - 1.7) ** 2

    starts = np.random.default_rng(0).uniform(0.2, 3, (50, 4))
    assert sum(minimize(sphere, x0, optimizer=CLASSIC).success for x0 in starts) >= 42


@pytest.mark.parametrize("name", FLAT)
def test_a_flat_loss_is_called_flat(name, any_width):
    result = on_surface(name, optimizer=CLASSIC)
    assert not result.success and "flat" in result.message and result.steps < 200, result


def test_what_the_data_do_not_identify_is_named_and_left_alone():
    result = on_surface("an unused parameter", optimizer=CLASSIC)
    assert result.params[1] == 2 and "other parameters fit as well" in result.message


@slow
@pytest.mark.parametrize("name", ["saddle", "maximum", "zero factorization"])
def test_an_optimizer_that_never_leaves_a_saddle_gets_no_success(name):
    result = on_surface(name, optimizer=optax.adam(0.1))
    assert not result.success and "saddle" in result.message


def squares(w, columns, y):
    return (((columns * w).sum(axis=1) - y) ** 2).mean()


def least_squares(columns, y):
    centred = np.column_stack([columns[:, 0], columns[:, 1:] - columns[:, 1:].mean(axis=0)])
    basis = np.linalg.qr(centred / np.abs(centred).max(axis=0))[0]
    return ((y - basis @ (basis.T @ y)) ** 2).mean()


def trends():
    noise = np.random.default_rng(0).standard_normal(35)
    years, seconds = np.arange(1990.0, 2025), 1.7e9 + 86_400 * np.arange(35.0)
    curve = 3 + 0.5 * (years - 2000) + 0.05 * (years - 2000) ** 2 + noise
    return {
        "a line in years": (np.vander(years, 2, True), 0.5 * (years - 2000) + noise),
        "a line in Unix time": (np.vander(seconds, 2, True), np.arange(35.0) + noise),
        "a parabola in years": (np.vander(years, 3, True), curve),
    }


@slow
@pytest.mark.parametrize("name", trends())
@pytest.mark.parametrize(
    "optimizer", [None, CLASSIC, optax.adam(0.01)], ids=["default", "irprop_plus", "adam"]
)
def test_no_success_on_the_wall_of_a_valley(name, optimizer, any_width):
    columns, y = trends()[name]
    for max_steps in (*range(6, 15), 100, 10_000):
        options = dict(args=(columns, y), optimizer=optimizer, max_steps=max_steps)
        result = minimize(squares, np.zeros(columns.shape[1]), **options)
        excess = squares(np.float64(result.params), columns, y) / least_squares(columns, y) - 1
        assert not result.success or excess < 0.05, result
    assert result.success or optimizer is not None


@slow
@pytest.mark.parametrize("optimizer", [None, CLASSIC], ids=["default", "irprop_plus"])
def test_success_on_a_sum_of_exponentials_is_only_at_its_minimum(optimizer, x64):
    """This is Lanczos's problem, whose valley is long, curved and nearly level."""
    times, truth = np.linspace(0, 1.15, 24), np.array([0.0951, 1, 0.8607, 3, 1.5576, 5])

    def curve(p):
        return p[::2] @ jnp.exp(-p[1::2, None] * times)

    def loss(p):
        return ((curve(p) - curve(truth)) ** 2).sum()

    x0 = np.array([1.2, 0.3, 5.6, 5.5, 6.5, 7.6])
    for max_steps in (10, 30, 100, 300, 1000, 10_000):
        result = minimize(loss, x0, optimizer=optimizer, max_steps=max_steps)
        assert not result.success or result.value < 1e-20, result
    assert result.success or optimizer is not None


@slow
@pytest.mark.parametrize(("size", "x64"), [(100, False), (5000, False), (5000, True)])
def test_a_valley_and_a_saddle_show_among_many_parameters(size, x64, configure):
    configure(jax_enable_x64=x64)
    columns, y = trends()["a line in years"]

    def loss(p, saddle):
        rest = ((p[4:] - jnp.linspace(1, 2, size - 4)) ** 2).mean()
        return (
            squares(p[:2], columns, y)
            + (p[2] * p[3] - saddle) ** 2
            + p[2] ** 2 / 9
            + p[3] ** 2 / 9
            + rest
        )

    for saddle, least in [(0.0, 0), (1.0, 17 / 81)]:
        for max_steps in (30, 60, 100, 200, 10_000):
            result = minimize(loss, jnp.zeros(size), args=(saddle,), max_steps=max_steps)
            assert not result.success or result.value < least_squares(columns, y) + least + 1e-2
        # In float32, a limited-memory model may not get to the end of this valley.
        assert result.success or (size, x64) == (5000, False)


@slow
def test_a_weak_saddle_shows_under_a_wide_spectrum(any_width):
    def loss(x, bend, signal):
        rest, across, along = x[2:], x[0] - x[1], x[0] + x[1]
        smoothing = ((rest - signal) ** 2).sum() / 100 + (jnp.diff(rest) ** 2).sum()
        return smoothing + across**2 + bend * along**2 + 1e-6 * along**4

    signal = np.random.default_rng(0).standard_normal(2000)
    level, saddle = (
        minimize(loss, np.zeros(2002), args=(bend, signal), optimizer=CLASSIC)
        for bend in (1e-3, -1e-3)
    )
    assert level.success and saddle.success
    np.testing.assert_allclose(level.value - saddle.value, 1e-3**2 / 4e-6, rtol=1e-2)


@slow
def test_no_success_when_the_directions_run_out(x64):
    def chain(x):
        return (jnp.diff(x, prepend=0) ** 2).sum()

    # This is the minimum, but that takes as many directions as parameters to show.
    result = minimize(chain, np.zeros(4000), optimizer=CLASSIC)
    assert not result.success and "ill-conditioned" in result.message


@slow
@pytest.mark.parametrize("rank", [2, 8])
def test_an_all_zero_factorization_is_solved(rank):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((20, rank)) @ rng.standard_normal((rank, 15))
    matrix += 0.1 * rng.standard_normal(matrix.shape)
    x0 = jnp.zeros((20, rank)), jnp.zeros((rank, 15))
    result = minimize(lambda p: ((p[0] @ p[1] - matrix) ** 2).sum(), x0)
    assert result.success
    least = (np.linalg.svd(matrix)[1][rank:] ** 2).sum()
    np.testing.assert_allclose(result.value, least, rtol=1e-4)


@slow
def test_the_check_is_a_small_share_of_a_large_run(optimized):
    size = 200_000
    weights, centre = jnp.logspace(-2, 2, size), jnp.sin(jnp.arange(size) + 0.5)

    def loss(x, weights, centre, coupling):
        alone = (weights * jnp.log(jnp.cosh(x - centre))).mean() + (x**2).mean() / 100
        return alone + coupling * (jnp.diff(x) ** 2).mean()

    for coupling, most in [(0.0, 20), (0.01, 80)]:
        args = weights, centre, coupling
        result = minimize(loss, jnp.zeros(size), args=args, optimizer=CLASSIC)
        assert result.success and result.evaluations - result.steps < most


@slow
def test_a_nan_gradient_is_seen_in_arrays_of_any_size():
    def solve(x0):
        return minimize(lambda x: jnp.linalg.norm(x) + ((x - 3) ** 2).sum(), x0, optimizer=CLASSIC)

    for result in (solve(jnp.zeros(4096)), jax.vmap(solve)(jnp.zeros((2000, 5)))):
        assert (result.status == Status.NON_FINITE).all() and not result.success.any()


@slow
@pytest.mark.parametrize("optimizer", [None, CLASSIC], ids=["default", "irprop_plus"])
def test_an_infinite_slope_at_a_bound(optimizer):
    def root(p):
        return jnp.sqrt(p[0]) + (p[1] - 2) ** 2

    def barrier(p):
        return p[0] - 1e-6 * jnp.log(p[0]) + 1e-6 * (p[1] - 2) ** 2

    def loss(p, number):
        return jax.lax.switch(number, [root, barrier], p)

    for number, least in enumerate([[0, 2], [1e-6, 2]]):
        options = dict(args=(np.int32(number),), bounds=(0, None), optimizer=optimizer)
        result = minimize(loss, jnp.ones(2), **options)
        assert result.success
        np.testing.assert_allclose(result.params, least, rtol=1e-2)


BOXED = rpropx.irprop_plus(bounds=(0.1, None))


@pytest.mark.parametrize(
    ("optimizer", "bounds"),
    [
        pytest.param(BOXED, None, marks=slow),
        pytest.param(BOXED, (None, 9), marks=slow),
        (optax.chain(optax.clip(1.0), BOXED), (None, 9)),
        pytest.param(optax.flatten(BOXED), (None, 9), marks=slow),
        pytest.param(optax.partition({0: BOXED, 1: CLASSIC}, [0, 1]), (None, 9), marks=slow),
    ],
)
def test_the_boxes_of_minimize_and_of_the_optimizer_intersect(optimizer, bounds):
    result = minimize(lambda p: p[0] + (p[1] - 12) ** 2, [5, 5], optimizer=optimizer, bounds=bounds)
    assert result.success and result.params[0] == np.float32(0.1)
    np.testing.assert_allclose(result.params[1], 9 if bounds else 12, rtol=1e-4)


@slow
@pytest.mark.parametrize(
    ("optimizer", "held_at"),
    [
        (optax.selective_transform(CLASSIC, freeze_mask=[False, True]), 5),
        (optax.chain(optax.adam(0.2), optax.keep_params_nonnegative()), 0),
    ],
    ids=["frozen", "clipped"],
)
def test_what_the_optimizer_holds_is_not_moved(optimizer, held_at):
    result = minimize(lambda p: (p[0] - 1) ** 2 + (p[1] + 1) ** 2, [5, 5], optimizer=optimizer)
    assert not result.success and "`frozen=`" in result.message and result.params[1] == held_at
    np.testing.assert_allclose(result.params[0], 1, atol=1e-2)
    assert result.steps < 200


@slow
@pytest.mark.parametrize("optimizer", [CLASSIC, optax.lbfgs()], ids=["irprop_plus", "lbfgs"])
def test_every_evaluation_is_counted(optimizer):
    calls = []

    def loss(x):
        jax.debug.callback(calls.append, x)
        return rosenbrock(x) / 100 + (x**2).sum()

    result = minimize(loss, jnp.ones(2), optimizer=optimizer)
    jax.effects_barrier()
    assert result.success and result.evaluations == len(calls) > result.steps + 1


@slow
def test_an_adaptive_solver_is_noise_and_no_failure(x64):
    import diffrax

    times = jnp.linspace(0, 10, 30)

    def solve(rates, rtol):
        def field(t, y, _):
            a, b, c, d = rates
            return jnp.array([a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]])

        options = dict(
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol, rtol / 100),
            throw=False,
        )
        term, y0 = diffrax.ODETerm(field), jnp.array([10.0, 5.0])
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 10, 0.1, y0, **options).ys

    def loss(rates, data, rtol):
        return ((solve(rates, rtol) - data) ** 2).mean()

    truth = jnp.array([1.1, 0.4, 0.4, 0.1])
    exact = solve(truth, jnp.array(1e-10))
    for noise in (0, 0.1):
        data = exact + noise * np.random.default_rng(0).standard_normal(exact.shape)
        for rtol in (1e-4, 1e-5, 1e-6):
            result = minimize(loss, truth * np.array([0.9, 1.1, 1.1, 0.9]), args=(data, rtol))
            assert result.success and result.steps <= 100 and "float64" not in result.message
            np.testing.assert_allclose(result.params, truth, rtol=0.03)
    with pytest.raises(TypeError, match="DirectAdjoint"):
        rpropx.uncertainty(loss, result, args=(data, rtol))


def softmax_loss(weights, features, labels, penalty):
    logits = features @ weights[1:] + weights[0]
    fit = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return fit + penalty * (weights[1:] ** 2).sum()


@slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_softmax_of_balanced_classes_stays_near_its_start(dtype, x64):
    """At 0 the intercepts' derivatives are all rounding, and their sum never matters."""
    from sklearn.datasets import load_iris

    features, labels = load_iris(return_X_y=True)
    rng, start = np.random.default_rng(0), np.zeros((5, 3), dtype)
    for _ in range(40):
        rows = rng.permutation([50 * c + rng.permutation(50)[:30] for c in range(3)]).ravel()
        args = features[rows].astype(dtype), labels[rows], 1e-3
        result = minimize(softmax_loss, start, args=args)
        assert result.success and np.abs(result.params).max() < 2000

    separable = features[:90].astype(dtype), labels[:90], 0.0
    result = minimize(softmax_loss, start, args=separable)
    assert result.value < 1e-10
    assert result.success or re.search("separated|saturated", result.message)


@slow
def test_a_run_ends_once_its_optimizer_has_lost_the_best_point():
    def lucky_at_the_start(x):
        return (x - 3) ** 2 - 10 * (x == 0)

    result = rpropx.minimize(lucky_at_the_start, 0.0, optimizer=rpropx.irprop_minus())
    assert result.status == rpropx.Status.NO_PROGRESS and not result.success
    assert 1000 <= result.steps < 2000
