"""Every optimizer inside the real training loops of other libraries."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState
from support import KERNELS, bowl, each, slow, start, train

import rpropx

QUICK_COMPILE = True
X = np.float32(np.random.default_rng(0).standard_normal((40, 3)))
Y = X @ np.float32([[1.0], [-2.0], [0.5]]) + 0.3
STEPS = 800
# `irprop_minus` stands for the rules that need neither the loss nor the parameters.
HOSTED = [*KERNELS, "irprop_minus"]


def error(prediction):
    return ((prediction - Y) ** 2).mean()


@each(HOSTED, quick=["irprop_plus"])
def test_flax_nnx(make):
    from flax import nnx  # Here, so that .ci/versions can leave it out when it lags behind JAX.

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make(), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: error(m(X)))(model)
        optimizer.update(model, grads, value=value)

    def loss(p):
        return error(X @ p["kernel"] + p["bias"])

    params = nnx.to_pure_dict(nnx.state(model))
    expected = rpropx.step_sizes(train(make(), loss, params, 4)[1])
    for i in range(STEPS):
        if i == 4:
            sizes = nnx.to_pure_dict(rpropx.step_sizes(optimizer.opt_state))
            chex.assert_trees_all_close(sizes, expected, rtol=0.02)
        step(model, optimizer)
    assert error(model(X)) < 1e-3


@each(KERNELS, quick=["irprop_plus"])
def test_flax_nnx_with_arrays_and_its_own_trees_as_settings(make):
    from flax import nnx

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.zeros)
    rates = jax.tree.map(lambda x: jnp.full_like(x, 0.05), nnx.state(model))
    upper = jax.tree.map(lambda x: jnp.full_like(x, 0.25), nnx.state(model))
    lower = {"kernel": np.float32([[-3], [-1], [-3]]), "bias": None}
    optimizer = nnx.Optimizer(model, make(rates, bounds=(lower, upper)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: error(m(X)))(model)
        optimizer.update(model, grads, value=value)

    for _ in range(300):
        step(model, optimizer)
    np.testing.assert_allclose(model.kernel[:2, 0], [0.25, -1], atol=1e-3)


@each(HOSTED, quick=["irprop_plus"])
def test_flax_train_state(make):
    model = linen.Dense(1)

    def loss(params):
        return error(model.apply(params, X))

    params = model.init(jax.random.key(0), X)
    state = TrainState.create(
        apply_fn=model.apply, params=params, tx=rpropx.with_value(make(), loss)
    )
    state = jax.lax.fori_loop(
        0, STEPS, lambda _, s: s.apply_gradients(grads=jax.grad(loss)(s.params)), state
    )
    assert loss(state.params) < 1e-3


@each(HOSTED, quick=["irprop_plus"])
@pytest.mark.parametrize("filtered", [True, False])
def test_equinox(make, filtered):
    model = eqx.nn.MLP(3, 1, 4, 0, key=jax.random.key(0))  # Its activations are leaves too.
    optimizer = make()
    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model, state):
        value, grads = eqx.filter_value_and_grad(lambda m: error(jax.vmap(m)(X)))(model)
        params = eqx.filter(model, eqx.is_inexact_array) if filtered else model
        updates, state = optimizer.update(grads, state, params, value=value)
        return eqx.apply_updates(model, updates), state

    for _ in range(STEPS):
        model, state = step(model, state)
    assert error(jax.vmap(model)(X)) < 1e-3


@each(HOSTED, quick=["irprop_plus"])
def test_optimistix(make):
    solver = optimistix.OptaxMinimiser(make(), rtol=1e-6, atol=1e-6)
    solution = optimistix.minimise(
        lambda p, _: bowl(p), solver, start(), max_steps=STEPS, throw=False
    )
    assert bowl(solution.value) < 1e-3


@each(HOSTED, quick=())
def test_numpyro(make):
    def model():
        mean = numpyro.sample("mean", numpyro.distributions.Normal(0, 1))
        numpyro.sample("y", numpyro.distributions.Normal(mean, 1), obs=jnp.array([1.0, 2.0, 3.0]))

    guide = numpyro.infer.autoguide.AutoDelta(model)
    svi = numpyro.infer.SVI(model, guide, make(), numpyro.infer.Trace_ELBO())
    result = svi.run(jax.random.key(0), STEPS, progress_bar=False)
    np.testing.assert_allclose(result.params["mean_auto_loc"], 1.5, atol=0.02)


@slow
def test_flax_nnx_state_as_the_bounds_of_a_model_in_minimize():
    from flax import nnx

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    upper = jax.tree.map(lambda _: 0.25, nnx.state(model))
    options = dict(optimizer=rpropx.irprop_plus(), bounds=(None, upper))
    result = rpropx.minimize(lambda model: error(model(X)), model, **options)
    assert result.params.kernel[0, 0] == 0.25


@each(["adam", "irprop_plus"], quick=())
def test_numpyro_reports_the_nan_that_its_stable_update_keeps_from_the_optimizer(make):
    def model():
        x = numpyro.param("x", 1.0)
        numpyro.factor("barrier", jnp.log(x) - 10 * x)

    def losses(**options):
        svi = numpyro.infer.SVI(model, lambda: None, make(2.0), numpyro.infer.Trace_ELBO())
        return svi.run(jax.random.key(0), 100, progress_bar=False, **options).losses

    assert np.isnan(losses(stable_update=True)[1:]).all()
    if make.needs_value:
        np.testing.assert_allclose(losses()[-1], 1 + np.log(10), rtol=1e-4)


@slow
def test_flax_serializes_a_whole_result():
    result = rpropx.minimize(bowl, start(), optimizer=rpropx.irprop_plus(), history=True)
    restored = serialization.from_bytes(result, serialization.to_bytes(result))
    chex.assert_trees_all_equal(restored, result)
    assert restored.message == result.message

    errors = rpropx.uncertainty(bowl, result)
    restored = serialization.from_bytes(errors, serialization.to_bytes(errors))
    np.testing.assert_array_equal(restored.covariance, errors.covariance)


def test_with_value_mistakes():
    with pytest.raises(TypeError, match="`fun`"):
        rpropx.with_value(optax.sgd(1), 1.0)
    with pytest.raises(ValueError, match="params=None"):
        rpropx.with_value(optax.sgd(1), bowl).update(1.0, ())
