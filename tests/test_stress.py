"""Streams of hostile numbers."""

import jax
import jax.numpy as jnp
import numpy as np
from support import bowl, each, feed, is_finite, matrix, start, stepper, train

QUICK_COMPILE = True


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


# Each kind of bounds meets a half and a full precision.
STREAMS = [
    ("float32", (-5.3, 0.1)),
    ("float32", None),
    ("float16", None),
    ("float16", (1e-3, None)),
    ("bfloat16", (-5.3, 0.1)),
    ("float64", (1e-3, None)),
]


@matrix("dtype, bounds", STREAMS, quick=["irprop_plus"])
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


@each(quick=["irprop_plus", "minibatch_rprop"])
def test_converges_after_a_burst_of_nan(make):
    optimizer = make()

    @jax.jit
    def run(first, length):
        def step(i, carry):
            factor = jnp.where((first <= i) & (i < first + length), np.nan, 1)
            return stepper(optimizer, lambda p: bowl(p) * factor)(*carry)

        carry = start(), optimizer.init(start())
        return bowl(jax.lax.fori_loop(0, first + length + 2000, step, carry)[0])

    for first, length in [(0, 1), (0, 300), (5, 1), (5, 300)]:
        assert run(first, length) < 1e-8, (first, length)


@each(quick=())
def test_converges_after_the_loss_shifts_upwards(make):
    optimizer = make()
    params, state, _ = train(optimizer, bowl, start(), 5)
    params = train(optimizer, lambda p: 100 + bowl(p), params, 2000, state)[0]
    assert bowl(params) < 1e-3
