"""Chunks, on the device or streamed, equal one batch."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType
from support import KERNELS, each, train

import rpropx

QUICK_COMPILE = True
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((23, 3)), RNG.standard_normal(23) + np.arange(23) / 5


def loss(params, x, y):
    return ((jnp.tanh(x @ params["w"]) + params["b"] - y) ** 2).mean() + 0.1 * params["b"] ** 2


def start():
    return {"w": jnp.ones(3), "b": jnp.zeros(())}


def stream(optimizer, params, passes, x=X):
    @jax.jit
    def step(params, state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(grads, state, params, value=value, weight=len(y))
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for i in [0, 10, 20] * passes:
        params, state = step(params, state, x[i : i + 10], Y[i : i + 10])
    return params, state


@each([*KERNELS, "irprop_minus"], quick=["irprop_plus"])
def test_both_equal_the_one_batch_run(make, x64):
    expected, state, _ = train(make(0.3), lambda p: loss(p, X, Y), start(), 15)
    on_device = train(make(0.3), lambda p: rpropx.chunked(loss, 10)(p, X, Y), start(), 15)[0]
    streamed, outer = stream(rpropx.accumulate(make(0.3), 3), start(), 15)
    chex.assert_trees_all_close(on_device, streamed, expected, rtol=1e-6)
    chex.assert_trees_all_close(rpropx.step_sizes(outer), rpropx.step_sizes(state), rtol=1e-4)


def test_multisteps_differs_from_the_one_batch_run():
    """Why `accumulate` exists: even with equal chunks, the inner optimizer sees the wrong loss."""
    optimizer = optax.MultiSteps(rpropx.irprop_plus(), 2)
    state = optimizer.init(jnp.zeros(()))
    for value in (1.0, 3.0):
        state = optimizer.update(jnp.ones(()), state, jnp.zeros(()), value=value)[1]
    assert state.inner_opt_state.prev_value == 3


@pytest.mark.parametrize("size", [1, 23, 100])
def test_chunk_sizes_at_the_edges(size):
    got = jax.value_and_grad(rpropx.chunked(loss, size))(start(), X, Y)
    chex.assert_trees_all_close(got, jax.value_and_grad(loss)(start(), X, Y), rtol=1e-4)


def test_chunked_gradient_holds_one_chunk(cpu_devices):
    def wide(w, x):
        return jnp.sin(jnp.sin(x * w)).mean()

    def temporary(fun):
        compiled = jax.jit(jax.grad(fun)).lower(jnp.ones((1, 512)), jnp.ones((8192, 1))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(rpropx.chunked(wide, 64)) < 8192 * 512 * 4 / 10


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_chunked_copies_no_data(axis_type, cpu_devices):
    mesh = axis_type and jax.make_mesh((4,), ("x",), (axis_type,), devices=cpu_devices)
    gradient = jax.jit(jax.grad(rpropx.chunked(lambda w, x: jnp.tanh((x * w).sum(1)).mean(), 1001)))

    def temporary(rows):
        sharding = mesh and jax.NamedSharding(mesh, P("x"))
        data = jax.ShapeDtypeStruct((rows, 64), jnp.float32, sharding=sharding)
        return gradient.lower(jnp.ones(64), data).compile().memory_analysis().temp_size_in_bytes

    one_chunk = 1001 * 64 * 4
    assert temporary(200_000) < 3 * one_chunk and temporary(2_000_000) < 3 * one_chunk


@pytest.mark.parametrize("size", [3, 9])
def test_chunked_on_an_explicit_mesh_whose_devices_do_not_divide_the_chunk(size, cpu_devices):
    expected = jax.value_and_grad(loss)(start(), X[:20], Y[:20])
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=cpu_devices)):
        data = jax.device_put((X[:20], Y[:20]), P("x"))
        got = jax.jit(jax.value_and_grad(rpropx.chunked(loss, size)))(start(), *data)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-4)


def test_accumulate_takes_a_whole_model_and_keywords_that_it_does_not_use():
    model = eqx.nn.MLP(3, "scalar", 2, 1, key=jax.random.key(0))
    optimizer = rpropx.accumulate(rpropx.irprop_plus(0.25), 2)
    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    grads = jax.tree.map(jnp.ones_like, eqx.filter(model, eqx.is_inexact_array))
    for expected in (0, -0.25):
        options = dict(value=1.0, weight=1, value_fn=lambda model: model(X[0]), phase="train")
        updates, state = optimizer.update(grads, state, model, **options)
        chex.assert_trees_all_equal(updates, optax.tree.full_like(grads, expected))


def test_a_nan_chunk_spoils_only_its_own_pass():
    spoiled = X.copy()
    spoiled[0] = np.nan
    params, state = stream(rpropx.accumulate(rpropx.irprop_plus(), 3), start(), 2, spoiled)
    chex.assert_trees_all_equal(params, start())
    chex.assert_tree_all_finite(state)


def test_half_precision_and_untrainable_leaves_with_any_optimizer():
    params = {"w": jnp.ones(2, "bfloat16"), "n": jnp.array(3)}
    optimizer = rpropx.accumulate(rpropx.irprop_minus(0.25), 300)
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    state = optimizer.init(params)
    for _ in range(300):
        updates, state = optimizer.update(grads, state, params, weight=1)
    chex.assert_trees_all_equal(updates, {"w": jnp.full(2, -0.25, "bfloat16"), "n": jnp.array(0)})


def test_mistakes():
    optimizer, x = rpropx.accumulate(rpropx.irprop_plus(), 2), jnp.ones(())
    for options, message in [
        ({"value": 1.0}, "weight"),
        ({"value": 1.0, "weight": -1}, "weight"),
        ({"weight": 1}, "value"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.update(x, optimizer.init(x), x, **options)
    searching = rpropx.accumulate(optax.lbfgs(), 2)
    with pytest.raises(ValueError, match="only the last chunk"):
        searching.update(x, searching.init(x), x, value=1.0, weight=1, grad=x, value_fn=jnp.square)
    with pytest.raises(ValueError, match="num_chunks"):
        rpropx.accumulate(optimizer, 0)
    with pytest.raises(ValueError, match="same rows"):
        rpropx.chunked(loss, 4)(start(), X, Y[1:])
