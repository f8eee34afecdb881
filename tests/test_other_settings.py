"""A state that meets other settings than those that made it goes on well, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KERNELS, WITH_ADAM, bowl, each, is_finite, start, stepper, train

import rpropx

QUICK_COMPILE = True


def is_packed(state):
    return hasattr(state, "packed")


@each(WITH_ADAM, quick=["irprop_plus"])
def test_a_float64_state_without_x64(make):
    with jax.enable_x64():
        saved = jax.device_get(train(make(), bowl, start("float64"), 5)[:2])
    with np.errstate(over="ignore"):  # This is how Orbax and `jit` narrow it.
        params, state = jax.tree.map(jnp.asarray, saved)
    if is_packed(state):
        for restored in (saved[1], state):
            with pytest.raises(ValueError, match="jax_enable_x64"):
                stepper(make(), bowl)(params, restored)
            with pytest.raises(ValueError, match="jax_enable_x64"):
                rpropx.upgrade(restored, make().init(params))
    else:
        assert bowl(train(make(), bowl, params, 1000, state)[0]) < 1e-6


@each(KERNELS, quick=["irprop_plus"])
def test_a_state_that_was_cast_to_half_precision_is_refused(make):
    def halved(x):
        return x.astype("bfloat16") if x.dtype == "float32" else x

    state = jax.tree.map(halved, make().init(start()))
    with pytest.raises(ValueError, match="half precision"):
        stepper(make(), bowl)(start(), state)


@each(KERNELS, quick=["irprop_plus"])
def test_other_bounds(make):
    @jax.jit
    def run(params, state, upper):
        return train(make(bounds=(None, upper)), bowl, params, 600, state)[:2]

    carry = start(), make(bounds=(None, 2)).init(start())
    for upper in (0.5, 0.2, 0.6):
        carry = run(*carry, upper)
        np.testing.assert_allclose(carry[0]["w"], upper, atol=1e-3)
    params, state, _ = train(make(), bowl, carry[0], 1000, carry[1])
    assert bowl(params) < 1e-5 and is_finite(state)


@pytest.mark.parametrize(
    "saved_by, used_by",
    [
        (rpropx.rprop_plus(), rpropx.rprop_plus(bounds=(0, 1))),
        (rpropx.accelerated_rprop(memory=2), rpropx.accelerated_rprop(memory=3)),
        (rpropx.accelerated_rprop(), rpropx.accelerated_rprop(dense=False)),
        (rpropx.minibatch_rprop(), rpropx.minibatch_rprop(basis=False)),
        (rpropx.rprop_plus(), rpropx.irprop_plus_full()),
        (optax.adam(0.1), rpropx.accelerated_rprop()),
    ],
    ids=["bounds", "memory", "dense", "basis", "rule", "adam"],
)
def test_settings_that_shape_the_state_must_be_the_same(saved_by, used_by):
    state = jax.eval_shape(saved_by.init, start())
    with pytest.raises(ValueError, match=r"does not fit|needs a state of type"):
        jax.eval_shape(stepper(used_by, bowl), start(), state)
