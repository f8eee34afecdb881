"""Streams of hostile numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import bowl, each, feed, is_finite, start, train


def hostile(rng, shape, dtype, share):
    info = jnp.finfo(dtype)
    special = [
        np.nan,
        np.inf,
        0,
        info.smallest_subnormal,
        info.tiny,
        info.max,
        float(info.max) ** 0.5,
    ]
    odd = rng.choice(np.array(special, float), shape) * rng.choice([-1, 1], shape)
    return jnp.asarray(np.where(rng.random(shape) < share, odd, rng.normal(0.5, 1, shape)), dtype)


@each()
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("bounds", [None, (-5.3, 0.1), (1e-3, None)], ids=str)
def test_nothing_becomes_non_finite_or_leaves_the_box(make, dtype, bounds, configure):
    configure(jax_enable_x64=dtype == "float64")
    params = {"w": jnp.full((3, 2), 0.0625, dtype), "b": jnp.full((), 0.03125, dtype)}
    run = jax.jit(lambda grads, values: feed(make(0.7, bounds=bounds), params, grads, values))
    for seed, share in enumerate([0.002, 0.02, 0.2, 0.9] * 2):
        rng = np.random.default_rng(seed)
        grads = jax.tree.map(
            lambda x, r=rng, s=share: hostile(r, (600, *x.shape), dtype, s), params
        )
        values = hostile(rng, (600,), jnp.result_type(float), share) - seed // 4 * jnp.arange(600.0)
        updates, path, states = run(grads, values)
        assert is_finite((updates, path, states))
        lower, upper = bounds or (None, None)
        for x in jax.tree.leaves(path):
            x = x if dtype == "float64" else x.astype("float32")
            np.testing.assert_array_equal(x, jnp.clip(x, lower, upper))


@each()
@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("length", [1, 300])
def test_converges_after_a_burst_of_nan(make, first, length):
    optimizer = make()
    params, state, _ = train(optimizer, bowl, start(), first)
    params, state, _ = train(optimizer, lambda p: bowl(p) * np.nan, params, length, state)
    assert bowl(train(optimizer, bowl, params, 2000, state)[0]) < 1e-8


@each()
def test_converges_after_the_loss_shifts_upwards(make):
    optimizer = make()
    params, state, _ = train(optimizer, bowl, start(), 5)
    params = train(optimizer, lambda p: 100 + bowl(p), params, 2000, state)[0]
    assert bowl(params) < 1e-3
