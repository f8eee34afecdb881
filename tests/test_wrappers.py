"""Inside Optax's wrappers, an optimizer does what it does alone."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KERNELS, NEED_VALUE, WITH_ADAM, bowl, each, matrix, slow, start, train

import rpropx

QUICK_COMPILE = True
CLOSE = dict(rtol=2e-3, atol=2e-4)
WRAPPERS = {
    "with_value": lambda inner: rpropx.with_value(inner, bowl),
    "chain": lambda inner: optax.chain(optax.identity(), inner),
    "named_chain": lambda inner: optax.named_chain(("first", optax.identity()), ("rprop", inner)),
    "partition": lambda inner: optax.partition({0: inner, 1: optax.sgd(1)}, {"w": 0, "b": 0}),
    "masked": lambda inner: optax.masked(inner, {"w": True, "b": True}),
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, 3),
}


@functools.cache
def unwrapped(make):
    params, state, _ = train(make(0.1), bowl, start(), 12)
    return params, rpropx.step_sizes(state)


def assert_runs_as_unwrapped(optimizer, make):
    expected, sizes = unwrapped(make)
    params, state, _ = train(optimizer, bowl, start(), 12)
    chex.assert_trees_all_close(params, expected, **CLOSE)
    chex.assert_trees_all_close(rpropx.step_sizes(state), sizes, rtol=0.02)


@each(["irprop_plus"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_changes_nothing(make, wrapper):
    assert_runs_as_unwrapped(WRAPPERS[wrapper](make(0.1)), make)


@each([*KERNELS, "irprop_minus"], quick=["irprop_plus"])
def test_all_wrappers_together_change_nothing(make):
    optimizer = optax.inject_hyperparams(make)(0.1)
    for wrap in WRAPPERS.values():
        optimizer = wrap(optimizer)
    assert_runs_as_unwrapped(optimizer, make)


@each(KERNELS, quick=())
def test_flatten(make):
    assert bowl(train(optax.flatten(make()), bowl, start(), 2000)[0]) < 1e-8


@each(KERNELS, quick=["irprop_plus"])
def test_partition_trains_each_group_and_merges_step_sizes(make):
    rates = {"w": 0.25, "b": 0.5}
    groups = {"w": make(rates, bounds=({"w": -2, "b": None}, None)), "b": rpropx.irprop_plus(rates)}
    optimizer = optax.partition(groups, {"w": "w", "b": "b"})
    sizes = rpropx.step_sizes(optimizer.init(start()))
    chex.assert_trees_all_equal(sizes, jax.tree.map(jnp.full_like, start(), rates))
    assert bowl(train(optimizer, bowl, start(), 2000)[0]) < 1e-5


@matrix("dtype", ["complex64", "bfloat16"])
def test_inject_hyperparams_casts_settings_to_the_parameters_dtype(make, dtype):
    params = jax.tree.map(lambda x: x * (1 + 1j) if dtype == "complex64" else x, start(dtype))
    assert bowl(train(optax.inject_hyperparams(make)(), bowl, params, 2000)[0]) < 1e-3


@each(KERNELS)
def test_map_params_finds_the_parameter_shaped_fields(make):
    optimizer = make({"w": 0.1, "b": 0.2}, bounds=({"w": -2, "b": -3}, None))
    state = optax.tree.map_params(optimizer, lambda _: "found", optimizer.init(start()))
    assert state[0] == {"w": "found", "b": "found"}


@matrix("reset_state", [False, True])
def test_lookahead(make, reset_state):
    optimizer = optax.lookahead(
        rpropx.with_value(make(), bowl), 20 if reset_state else 5, 0.5, reset_state
    )

    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(bowl)(params.fast), state, params)
        return optax.apply_updates(params, updates), state

    params = optax.LookaheadParams.init_synced(start())
    params, _ = jax.lax.fori_loop(0, 2000, step, (params, optimizer.init(params)))
    assert bowl(params.slow) < 1e-3


RNG = np.random.default_rng(0)
MATRIX, TARGET = np.float32(RNG.standard_normal((30, 6)) + 1), np.float32(RNG.standard_normal(30))


def least_squares(w):
    return ((MATRIX @ w - TARGET) ** 2).mean()


@each(WITH_ADAM, quick=["irprop_plus"])
def test_a_schedule_a_clip_or_weight_decay_may_follow(make):
    @jax.jit
    def final_loss(last_scale, longest, decay):
        optimizer = optax.chain(
            make(),
            optax.scale_by_schedule(lambda step: last_scale ** (step / 1000)),
            optax.clip(longest),
            optax.add_decayed_weights(-decay),
        )
        return least_squares(train(optimizer, least_squares, jnp.ones(6), 1000)[0])

    least = least_squares(np.linalg.lstsq(MATRIX, TARGET)[0])
    for settings in [(0.1, np.inf, 0.0), (1.0, 0.01, 0.0), (1.0, np.inf, 1e-3)]:
        assert final_loss(*settings) < 1.01 * least


@each(["accelerated_rprop", "accelerated_limited"], quick=())
def test_accelerated_rprop_makes_up_for_what_follows(make):
    times = np.linspace(0, 4, 30, dtype="float32")

    def loss(p):
        curve = p["height"] * jnp.exp(-p["rate"] * times) + p["floor"]
        return ((curve - 1200 * np.exp(-0.4 * times) - 80) ** 2).mean()

    @jax.jit
    def late_loss(scale, decay):
        mask = {"height": True, "rate": True, "floor": False}
        optimizer = optax.chain(make(), optax.scale(scale), optax.add_decayed_weights(-decay, mask))
        first = jax.tree.map(jnp.float32, {"height": 1000, "rate": 1, "floor": 0})
        return jnp.median(jax.vmap(loss)(train(optimizer, loss, first, 1500)[2])[-100:])

    for scale, decay in [(0.03, 0.0), (2.0, 0.0), (3.0, 0.0), (1.0, 1e-5), (1.0, 0.01)]:
        assert late_loss(scale, decay) < 1, (scale, decay)


@each(KERNELS, quick=["irprop_plus"])
def test_an_injected_schedule_gives_the_first_step_size(make):
    scheduled = optax.inject_hyperparams(make)(optax.cosine_decay_schedule(0.1, 6))
    chex.assert_trees_all_close(train(scheduled, bowl, start(), 12)[0], unwrapped(make)[0], **CLOSE)


def barrier(x):
    return (x - 0.01 * jnp.sqrt(x)).sum()


@each(KERNELS, quick=["irprop_plus"])
def test_apply_if_finite_only_delays_the_retreat_from_a_nan(make):
    def good_points(optimizer, steps):
        path = train(optimizer, barrier, jnp.ones(1), steps)[2][:, 0]
        assert (path < 0).any()
        points = path[path > 0][:20]
        # At the minimum the losses tie, and rounding decides on the next step.
        return points[np.cumsum(np.isclose(points, 0.005**2, rtol=1e-4, atol=0)) == 0]

    expected = good_points(make(2.0), 60)
    assert len(expected) >= 10
    np.testing.assert_allclose(
        good_points(optax.apply_if_finite(make(2.0), 3), 240), expected, 1e-3
    )


@slow
def test_minimize_shows_a_nan_through_apply_if_finite():
    optimizer = optax.apply_if_finite(rpropx.irprop_plus(2.0), 1000)
    result = rpropx.minimize(barrier, jnp.ones(1), optimizer=optimizer)
    np.testing.assert_allclose(result.params, 0.005**2, rtol=1e-2)


@slow
@pytest.mark.parametrize(
    "search",
    [optax.scale_by_backtracking_linesearch(20), optax.scale_by_zoom_linesearch(20)],
    ids=["backtracking", "zoom"],
)
def test_a_line_search_takes_the_same_steps_on_a_complex_loss_as_on_its_real_form(search):
    def values(loss, x0):
        optimizer = optax.chain(optax.sgd(1.0), search)
        return rpropx.minimize(
            loss, x0, optimizer=optimizer, max_steps=4, history=True
        ).history.value

    def real_form(x):
        return (x[0] - 1) ** 2 + 7 * (x[1] - 2) ** 2

    got = values(lambda z: real_form([z.real, z.imag]), 0j)
    np.testing.assert_allclose(got[:4], values(real_form, jnp.zeros(2))[:4], rtol=1e-3)


@each(NEED_VALUE)
def test_a_wrapper_that_drops_value_is_an_error(make):
    dropping = optax.chain(optax.MultiSteps(make(), 2).gradient_transformation())
    with pytest.raises(ValueError, match=r"rpropx\.with_value"):
        train(dropping, bowl, start(), 1)
