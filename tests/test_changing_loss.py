"""No run stalls when the loss changes, `value` is not the gradient's own, or the caller projects.

The problems are linear regressions, whose solutions NumPy and SciPy compute independently.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import nnls
from support import ACCELERATED, OPTIMIZERS, each, feed, slow, stepper, train

import rpropx

# The optimizers that undo whole steps. Each takes part in every test with `@every_rule`.
NAMES = ["irprop_plus_full", "adpbp90a", "adpbp90b", "accelerated_rprop", "accelerated_limited"]

QUICK_COMPILE = True
SEEDS, ROWS, COLUMNS, CHUNKS = 8, 48, 6, 4
every_rule = each(NAMES, quick=["irprop_plus_full", "adpbp90a"])


@pytest.fixture(params=["float32", pytest.param("float64", marks=slow)])
def tolerance(request, configure):
    """Run in each precision, and give the error that is allowed in it."""
    configure(jax_enable_x64=request.param == "float64")
    return {"float32": 2e-3, "float64": 1e-6}[request.param]


class Data(NamedTuple):
    x: Any
    y: Any

    def loss(self, w):
        return ((self.x @ w - self.y) ** 2).mean() / 2

    def fit(self, decay=0.0):
        hessian = self.x.T @ self.x / len(self.y) + decay * np.eye(self.x.shape[1])
        return np.linalg.solve(hessian, self.x.T @ self.y / len(self.y))

    def rows(self, first, count):
        return Data(*(jax.lax.dynamic_slice_in_dim(array, first, count) for array in self))


def draw(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, COLUMNS)) + 0.5 * rng.normal(size=(ROWS, 1))
    return Data(x, x @ rng.normal(size=COLUMNS) + rng.normal(size=ROWS))


PROBLEMS = [draw(seed) for seed in range(SEEDS)]
STARTS = np.random.default_rng(SEEDS).normal(size=(SEEDS, COLUMNS))


def run(optimizer, loss, steps, *, starts=STARTS, project=lambda w, step: w, pass_params=True):
    """The last parameters on each problem, for `loss(data, w, step)`."""

    def one(data, w):
        def body(step, carry):
            w, state = carry
            value, grad = jax.value_and_grad(loss, 1)(data, w, step)
            update, state = optimizer.update(grad, state, w if pass_params else None, value=value)
            return project(w + update, step), state

        return jax.lax.fori_loop(0, steps, body, (w, optimizer.init(w)))[0]

    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *PROBLEMS)
    return jax.jit(jax.vmap(one))(batch, np.array(starts))


def unchanged(data, w, step):
    return data.loss(w)


def assert_reaches(got, solution, tolerance):
    np.testing.assert_allclose(got, [solution(data) for data in PROBLEMS], 0, tolerance)


@slow
@every_rule
def test_loss_that_changes_at_every_tenth_step(make, tolerance):
    @jax.jit
    def fit(factor, shift):
        def loss(data, w, step):
            changes = jnp.minimum(step // 10, 60)
            return factor ** (changes % 5) * data.loss(w) + shift * changes

        return run(make(), loss, 400)

    assert_reaches(fit(factor=2, shift=0), Data.fit, tolerance)
    assert_reaches(fit(factor=1, shift=5), Data.fit, tolerance)


@slow
@every_rule
def test_resampled_points(make, tolerance):
    """The samples share their minimum, and each has a higher loss than the one before."""

    @jax.jit
    def fit(period):
        def loss(data, w, step):
            sample = step // period
            weights = jax.random.uniform(jax.random.key(sample), (ROWS,), minval=0.5)
            return (weights * (data.x @ (w - 3)) ** 2).mean() + sample

        return run(make(), loss, 400)

    for period in (5, 20):
        assert_reaches(fit(period), lambda data: np.full(COLUMNS, 3), tolerance)


@slow
@every_rule
def test_penalty_that_rises_at_every_step(make):
    def loss(data, w, step):
        return data.loss(w) + 0.01 * step * (w @ w + 1) / 2

    # The minimum has moved by more than 1, and the last point is a trial around it.
    assert_reaches(run(make(), loss, 500), lambda data: data.fit(decay=5.0), 2e-2)


@every_rule
def test_weight_decay_from_the_unpenalized_fit(make, tolerance):
    optimizer = optax.chain(optax.add_decayed_weights(1.0), make())
    got = run(optimizer, unchanged, 400, starts=[data.fit() for data in PROBLEMS])
    assert_reaches(got, lambda data: data.fit(decay=1.0), tolerance)


@slow
@every_rule
def test_weight_decay_from_elsewhere_in_a_long_run(make, tolerance):
    @jax.jit
    def fit(decay):
        return run(optax.chain(optax.add_decayed_weights(decay), make()), unchanged, 10_000)

    for decay in (0.05, 1.0):
        assert_reaches(fit(decay), functools.partial(Data.fit, decay=decay), tolerance)


@every_rule
def test_multisteps_passes_the_last_chunks_loss(make, tolerance):
    def loss(data, w, step):
        size = ROWS // CHUNKS
        return data.rows(step % CHUNKS * size, size).loss(w)

    got = run(optax.MultiSteps(make(), CHUNKS), loss, 600 * CHUNKS)
    assert_reaches(got, Data.fit, tolerance)


@slow
@every_rule
def test_lookahead_moves_the_parameters(make, tolerance):
    def one(data, w):
        optimizer = optax.lookahead(rpropx.with_value(make(), data.loss), 5, 0.5)

        def body(_, carry):
            w, state = carry
            update, state = optimizer.update(jax.grad(data.loss)(w.fast), state, w)
            return optax.apply_updates(w, update), state

        w = optax.LookaheadParams.init_synced(w)
        return jax.lax.fori_loop(0, 1000, body, (w, optimizer.init(w)))[0].slow

    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *PROBLEMS)
    assert_reaches(jax.jit(jax.vmap(one))(batch, STARTS), Data.fit, tolerance)


@each(NAMES, quick=["irprop_plus_full", "adpbp90b"])
def test_projection_that_holds_parameters_until_the_loss_changes(make, tolerance):
    """A step size that grew while its parameter was held would throw it far away afterwards."""

    def loss(data, w, step):
        return data._replace(y=jnp.where(step < 600, -data.y, data.y)).loss(w)

    got = run(make(), loss, 1100, project=lambda w, step: jnp.maximum(w, 0))
    assert_reaches(got, lambda data: nnls(data.x, data.y)[0], tolerance)


@slow
@every_rule
def test_mask_with_weight_decay(make, tolerance):
    @jax.jit
    def fit(first_step):
        def project(w, step):
            return jnp.where(step >= first_step, w.at[:2].set(0), w)

        optimizer = optax.chain(optax.add_decayed_weights(0.1), make())
        return run(optimizer, unchanged, 1000, project=project)

    def solution(data):
        return np.r_[0, 0, Data(data.x[:, 2:], data.y).fit(0.1)]

    for first_step in (0, 50):
        assert_reaches(fit(first_step), solution, tolerance)


@pytest.mark.parametrize("name", ["adpbp90a", pytest.param("adpbp90b", marks=slow)])
@pytest.mark.parametrize("decay", [0.05, pytest.param(1.0, marks=slow)])
def test_no_spike_under_weight_decay(name, decay):
    optimizer = optax.chain(optax.add_decayed_weights(decay), OPTIMIZERS[name]())
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *PROBLEMS)
    paths = jax.jit(jax.vmap(lambda data, w: train(optimizer, data.loss, w, 600)[2]))(batch, STARTS)
    assert np.abs(paths).max() < 10


@slow
@each([name for name in NAMES if name not in ACCELERATED])
def test_projected_network_trains_as_with_bounds(make):
    def late_loss(optimizer, seed):
        rng = jax.random.split(jax.random.key(seed), 3)
        x = jax.random.normal(rng[0], (64, 3))
        y = jnp.tanh(x @ jnp.abs(jax.random.normal(rng[1], (3,)))) + 0.3 * jnp.sin(2 * x[:, 0])

        def loss(w):
            return ((jnp.tanh(x @ w[:24].reshape(3, 8) + w[24:32]) @ w[32:] / 2 - y) ** 2).mean()

        def body(carry, _):
            w, state = stepper(optimizer, loss)(*carry)
            return (jnp.maximum(w, 0), state), loss(carry[0])

        w = jnp.maximum(0.5 * jax.random.normal(rng[2], (40,)), 0)
        return jax.lax.scan(body, (w, optimizer.init(w)), length=3000)[1][-1000:].min()

    projected, bounded = (
        jax.jit(jax.vmap(functools.partial(late_loss, optimizer)))(jnp.arange(SEEDS))
        for optimizer in (make(), make(bounds=(0, None)))
    )
    np.testing.assert_array_less(projected, 1.5 * bounded)


@slow
def test_full_backtracking_doubts_without_params(tolerance):
    def loss(data, w, step):
        return data.loss(w) + 5 * (step >= 10)

    got = run(rpropx.irprop_plus_full(), loss, 400, pass_params=False)
    assert_reaches(got, Data.fit, tolerance)


@pytest.mark.parametrize(
    ("name", "values", "rejections"),
    [
        ("irprop_plus_full", np.arange(60), 13),
        ("adpbp90a", np.arange(60), 8),
        ("adpbp90b", np.arange(60) % 2, 24),
        ("adpbp90b", np.arange(60), 9),  # It also rises at the point that an undo returns to.
    ],
)
def test_the_first_contradictions_are_put_down_to_hills(name, values, rejections):
    """The value rises at every step, while the gradient points onwards."""
    states = feed(OPTIMIZERS[name](), 0.0, [1] * 60, values)[2]
    assert states.undid.sum() == rejections


@slow
def test_adpbp90b_has_no_spike_on_separable_data(tolerance):
    def largest_weight(seed):
        x_key, w_key = jax.random.split(jax.random.key(seed))
        x = jax.random.normal(x_key, (100, 5))
        signs = jnp.sign(x @ jax.random.normal(w_key, (5,)))

        def loss(w):
            return jax.nn.softplus(-signs * (x @ w)).mean()

        return jnp.abs(train(rpropx.adpbp90b(), loss, jnp.zeros(5), 3000)[2]).max()

    assert jax.jit(jax.vmap(largest_weight))(jnp.arange(20)).max() < 1e6


@each(["accelerated_rprop", "accelerated_limited", "irprop_plus_full"], quick=())
def test_a_gradient_that_is_clipped_far_below_the_slope_of_the_loss(make):
    t = np.linspace(0, 10, 50, dtype="float32")
    counts = 1200 * np.exp(-t / 2.5) + 80 + np.random.default_rng(0).normal(0, 20, 50)

    def loss(p):
        return ((p[0] * jnp.exp(-t / p[1]) + p[2] - counts) ** 2).mean()

    @jax.jit
    def late_loss(norm):
        optimizer = optax.chain(optax.clip_by_global_norm(norm), make())
        path = train(optimizer, loss, jnp.array([1000.0, 1, 0]), 1000)[2]
        return jnp.median(jax.vmap(loss)(path[-100:]))

    for norm in (100.0, 1.0, 0.01):
        assert late_loss(norm) < 1.01 * late_loss(1e9) < 400
