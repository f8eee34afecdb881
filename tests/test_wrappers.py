"""Inside Optax's wrappers, an optimizer does what it does alone."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from support import KERNELS, NEED_VALUE, bowl, each, matrix, start, train

import rpropx

QUICK_COMPILE = True
CLOSE = dict(rtol=2e-3, atol=2e-4)
WRAPPERS = {
    "chain": lambda make: optax.chain(optax.identity(), make(0.1)),
    "named_chain": lambda make: optax.named_chain(
        ("first", optax.identity()), ("rprop", make(0.1))
    ),
    "partition": lambda make: optax.partition({0: make(0.1), 1: optax.sgd(1)}, {"w": 0, "b": 0}),
    "masked": lambda make: optax.masked(make(0.1), {"w": True, "b": True}),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(0.1), 3),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make)(0.1),
    "with_value": lambda make: rpropx.with_value(make(0.1), bowl),
}


@functools.cache
def unwrapped(make):
    params, state, _ = train(make(0.1), bowl, start(), 12)
    return params, rpropx.step_sizes(state)


@each([*KERNELS, "irprop_minus"], quick=["irprop_plus"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapper_changes_nothing(make, wrapper):
    expected, sizes = unwrapped(make)
    params, state, _ = train(WRAPPERS[wrapper](make), bowl, start(), 12)
    chex.assert_trees_all_close(params, expected, **CLOSE)
    chex.assert_trees_all_close(rpropx.step_sizes(state), sizes, rtol=0.02)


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


@each(quick=())
def test_lookahead(make):
    optimizer = optax.lookahead(rpropx.with_value(make(), bowl), 5, 0.5)

    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(bowl)(params.fast), state, params)
        return optax.apply_updates(params, updates), state

    params = optax.LookaheadParams.init_synced(start())
    assert bowl(jax.lax.fori_loop(0, 2000, step, (params, optimizer.init(params)))[0].slow) < 1e-3


@each(NEED_VALUE)
def test_a_wrapper_that_drops_value_is_an_error(make):
    dropping = optax.chain(optax.MultiSteps(make(), 2).gradient_transformation())
    with pytest.raises(ValueError, match=r"rpropx\.with_value"):
        train(dropping, bowl, start(), 1)
