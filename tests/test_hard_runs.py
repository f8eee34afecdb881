"""Whole runs on which optimizers of this kind tend to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    ACCELERATED,
    ADPBPS,
    CLASSIC,
    KERNELS,
    LIGHT,
    NEED_VALUE,
    OPTIMIZERS,
    RPROPS,
    bowl,
    each,
    feed,
    is_finite,
    matrix,
    slow,
    start,
    train,
)

import rpropx

QUICK_COMPILE = True
SIGN_BASED = [name for name in OPTIMIZERS if name not in ADPBPS]


@each(NEED_VALUE + ACCELERATED, quick=LIGHT)
def test_leaves_a_region_where_the_loss_is_nan(make):
    x = train(make(3.0), lambda x: x - jnp.log(x), 2.0, 300)[0]
    np.testing.assert_allclose(x, 1, atol=2e-3)


@each(SIGN_BASED, quick=())
def test_leaves_a_region_where_the_gradient_is_nan(make):
    x = train(make(2.0), lambda x: x - jnp.sqrt(x), 1.0, 2000)[0]
    np.testing.assert_allclose(x, 0.25, atol=1e-3)


@each(ADPBPS)
def test_adpbp_drops_the_velocity_that_led_to_nan(make):
    x = train(make(), lambda x: 10 * x**2 - jnp.sqrt(x), 1.0, 300)[0]
    np.testing.assert_allclose(x, 0.0855, atol=1e-4)


@slow
@each(ADPBPS)
@pytest.mark.parametrize("centre", [0, -500])
def test_adpbp_survives_overflowing_steps(make, centre, x64):
    path = train(make(), lambda x: (x - centre) ** 4, centre + 200.1, 1000)[2]
    assert is_finite(path)
    assert np.abs(path - centre).min() ** 4 < 1e-15


@pytest.mark.parametrize(
    ("loss", "x0", "rate"),
    [
        (lambda x: x**2 + 10 - 10 * jnp.cos(2 * np.pi * x), 0.1, 1.0),
        (lambda x: 1e15 + x**2, 1.0, 0.01),
    ],
    ids=["repeated step", "tied values"],
)
def test_full_backtracking_does_not_stall(loss, x0, rate, x64):
    assert abs(train(rpropx.irprop_plus_full(rate), loss, x0, 300)[0]) < 1e-7


@matrix("scale", [3e-9, 3e9], [name for name in SIGN_BASED if name != "minibatch_rprop"])
def test_parameters_of_any_scale(make, scale):
    x = train(make(), lambda x: (x / scale - 1) ** 2, scale / 3, 500)[0]
    np.testing.assert_allclose(x, scale, rtol=1e-3)


@each(RPROPS + ADPBPS, quick=["irprop_plus"])
def test_step_size_never_reaches_zero(make):
    sizes = feed(make(), 0.0, [1, -1] * 5000 + [1] * 50)[2].step_sizes
    assert sizes.min() > 0
    assert sizes[-1] > 1000 * sizes[-50]


@matrix("dtype", ["float16", "bfloat16", "float32"])
def test_endless_slope_stays_finite(make, dtype):
    _, path, states = feed(make(), jnp.zeros(2, dtype), jnp.ones((10_000, 2), dtype))
    assert is_finite((path, states))
    assert (path[-1] < -100).all()


@matrix(
    "dtype, x0, goal, weight",
    [("bfloat16", 256, 300, 1), ("float16", 1, 2, 1e-4)],
    quick=["irprop_plus", "minibatch_rprop"],
)
def test_half_precision_converges_to_its_precision(make, dtype, x0, goal, weight):
    def loss(x):
        return weight * (x.astype("float32") - goal) ** 2

    x = train(make(), loss, jnp.array(x0, dtype), 3000)[0]
    assert abs(float(x) - goal) <= 2 * float(jnp.finfo(dtype).eps) * goal


@matrix("dtype", ["float16", "bfloat16"], RPROPS + ADPBPS)
def test_half_precision_state_adapts_as_in_float32(make, dtype):
    half, single = (
        feed(make(), jnp.array(256, d), jnp.full(20, 1e-4, d))[2] for d in (dtype, "float32")
    )
    np.testing.assert_array_equal(half.step_sizes, single.step_sizes)


@each(quick=LIGHT)
def test_ends_exactly_on_the_face(make):
    def loss(p):
        return (p[0] - 2) ** 2 + (p[1] - 0.5) ** 2

    x, _, path = train(make(bounds=(0, 1)), loss, jnp.array([0.95, 0]), 2000)
    assert path.min() >= 0 and path.max() <= 1
    assert x[0] == 1
    np.testing.assert_allclose(x[1], 0.5, atol=1e-3)


@each(RPROPS + ADPBPS, quick=["irprop_plus"])
def test_step_size_does_not_grow_against_a_face(make):
    sizes = feed(make(0.5, bounds=(None, 1)), 0.9, [-1] * 20)[2].step_sizes
    np.testing.assert_array_equal(sizes, 0.5)


@each(KERNELS, quick=["irprop_plus"])
def test_complex_parts_adapt_separately(make):
    def loss(x, y):
        return (x - 1) ** 2 + (y - 2) ** 2

    z, _, _ = train(make(), lambda z: loss(z.real, z.imag), 0j, 2000)
    np.testing.assert_allclose(z, 1 + 2j, atol=1e-3)
    state = train(make(), lambda z: loss(z.real, z.imag), 0j, 30)[1]
    pair = rpropx.step_sizes(train(make(), lambda p: loss(*p), (0.0, 0.0), 30)[1])
    np.testing.assert_allclose(rpropx.step_sizes(state), complex(pair[0], pair[1]), rtol=1e-4)


@each(KERNELS, quick=["irprop_plus"])
def test_only_inexact_leaves_train(make):
    params = {"w": jnp.ones(2), "number": 2.0, "none": None, "empty": jnp.zeros((0, 3))}
    params |= {"int": jnp.array([2**30 + 1]), "python_int": 3, "flag": jnp.array(True)}

    def loss(p):
        return (p["w"] ** 2).sum() + p["number"] ** 2

    optimizer = make(bounds=(-5, 5))
    value, grads = jax.value_and_grad(loss, allow_int=True)(params)
    updates, state = optimizer.update(grads, optimizer.init(params), params, value=value)
    new = optax.apply_updates(params, updates)
    assert (new["w"] < 1).all() and new["number"] < 2
    for name in ("int", "python_int", "flag", "empty"):
        np.testing.assert_array_equal(new[name], params[name])
    assert all(leaf.size for leaf in jax.tree.leaves(state))  # Orbax refuses empty arrays.


@each(KERNELS, quick=LIGHT)
@pytest.mark.parametrize("empty", [{}, (), {"a": None}])
def test_empty_tree(make, empty):
    updates, state = make().update(empty, make().init(empty), empty, value=1.0)
    assert updates == empty
    assert jax.tree.leaves(state)  # Orbax refuses empty states.


@each([*CLASSIC, "accelerated_rprop", "accelerated_limited", "minibatch_rprop"], quick=())
def test_derivatives_with_respect_to_settings(make, x64):
    settings = {"learning_rate": 0.11} | (
        {"eta_plus": 1.3} if make.__name__ in RPROPS + ADPBPS else {}
    )

    @jax.jit
    @jax.value_and_grad
    def final_loss(settings):
        return bowl(train(make(**settings), bowl, start("float64")["w"], 5)[0])

    _, derivatives = final_loss(settings)
    for name, x in settings.items():
        above, below = (final_loss(settings | {name: x + h})[0] for h in (1e-7, -1e-7))
        np.testing.assert_allclose(derivatives[name], (above - below) / 2e-7, rtol=1e-4)
        assert derivatives[name] != 0


@each(NEED_VALUE + ACCELERATED, quick=["irprop_plus"])
def test_float32_parameters_see_a_float64_rise(make, x64):
    grads = jnp.array([1, -1], "float32")
    states = feed(make(), jnp.float32(0), grads, [1e6, 1e6 + 0.01])[2]
    assert jax.tree.map(lambda x: x[-1], states).undid
