"""Mistakes get an error that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ADPBPS, CLASSIC, KERNELS, NEED_VALUE, OPTIMIZERS, RPROPS, each, start

import rpropx

QUICK_COMPILE = True
BAD = [
    (OPTIMIZERS, "learning_rate", [0, -1, np.inf]),
    (CLASSIC, "eta_plus", [1, 0.5, np.inf]),
    (CLASSIC, "eta_minus", [0, 1, -0.5]),
    (RPROPS, "min_step_size", [-1]),
    (RPROPS, "max_step_size", [0]),
    (RPROPS, "grad_threshold", [-1]),
    (ADPBPS, "momentum", [-0.1, 1]),
    (["adpbp90b"], "tolerance", [-1]),
]


@pytest.mark.parametrize(
    ("name", "argument", "values"), [(n, a, v) for names, a, v in BAD for n in names]
)
def test_number_out_of_range(name, argument, values):
    for value in [*values, np.nan]:
        for wrap in (lambda x: x, np.float32, jnp.asarray):
            with pytest.raises(ValueError, match=f"`{argument}` must be .* but got {value}"):
                OPTIMIZERS[name](**{argument: wrap(value)})


@each(RPROPS)
def test_limits_that_contradict_each_other(make):
    with pytest.raises(ValueError, match=r"`min_step_size` .* at most max_step_size=1"):
        make(min_step_size=2, max_step_size=1)
    for limit in ({"min_step_size": 0.2}, {"max_step_size": 0.05}):
        with pytest.raises(ValueError, match="`learning_rate` must be between"):
            make({"a": jnp.array([0.1])}, **limit)
    make(jnp.float32(0.1), min_step_size=0.1, max_step_size=0.1)


@each()
def test_schedule(make):
    with pytest.raises(TypeError, match="only sets the first step sizes"):
        make(optax.constant_schedule(0.1))


@each(NEED_VALUE)
def test_value_missing_or_not_a_real_scalar(make):
    x = jnp.ones(2)
    with pytest.raises(ValueError, match=r"value=loss.*with_value"):
        make().update(x, make().init(x), x)
    for value in (x, x[:1], 1j, "1.0", (x[0], x[1])):
        with pytest.raises(ValueError, match="`value` must be a real scalar"):
            make().update(x, make().init(x), x, value=value)


@each()
def test_params_missing(make):
    optimizer = make(bounds=(0, 1)) if make.__name__ in RPROPS else make()
    with pytest.raises(ValueError, match="params=None"):
        optimizer.update(1.0, optimizer.init(0.5), value=1.0)


@each()
@pytest.mark.parametrize(
    "bounds",
    [
        (1, 0),
        (np.array([0, 0, 2]), 1),
        (0.5, {"w": 1, "b": 0}),
        ({"w": 0, "b": None}, {"w": -1, "b": 1}),
        (np.nan, 1),
        (np.inf, None),
        (0, 1, 2),
        1.0,
        ({"w": 0}, None),
        (np.zeros(5), None),
        (np.zeros(3), np.ones(4)),
        [(0, 1), (0, 1)],
    ],
    ids=str,
)
def test_bad_bounds(make, bounds):
    with pytest.raises(ValueError, match="`bounds`"):
        make(bounds=bounds).init(start())


@each()
@pytest.mark.parametrize("rate", [{"w": 0.1}, {"w": 0.1, "b": None}, np.ones(5)], ids=str)
def test_step_sizes_that_do_not_fit(make, rate):
    with pytest.raises(ValueError, match="`learning_rate`"):
        make(rate).init(start())


@each(KERNELS)
@pytest.mark.parametrize(
    "grad", [np.ones(1), np.ones((3, 3)), np.ones(3, int), np.ones(3, complex)]
)
def test_gradient_that_does_not_fit(make, grad):
    x = jnp.ones(3)
    with pytest.raises(ValueError, match="Each gradient must"):
        make().update(grad, make().init(x), x, value=1.0)


def test_traced_settings_pass():
    def first_update(rate, eta_minus, eta_plus, low, high, threshold, bound):
        limits = {"grad_threshold": threshold, "bounds": (-bound, bound)}
        optimizer = rpropx.irprop_plus(rate, eta_minus, eta_plus, low, high, **limits)
        return optimizer.update(1.0, optimizer.init(0.0), 0.0, value=0.0)[0]

    assert jax.jit(first_update)(0.5, 0.5, 1.2, 0.0, 1.0, 0.1, 0.25) == -0.25


def test_step_sizes_needs_exactly_one_owner():
    with pytest.raises(ValueError, match="no rpropx state"):
        rpropx.step_sizes(optax.adam(0.1).init(1.0))
    with pytest.raises(ValueError, match="several"):
        rpropx.step_sizes(optax.chain(rpropx.rprop_minus(), rpropx.rprop_minus()).init(start()))
