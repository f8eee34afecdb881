"""Under `shard_map` and a sharded `vmap`, each optimizer does what it does on one device."""

import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from support import VARIANTS, WITH_ADAM, each, slow, stepper, train

import rpropx

QUICK_COMPILE = True
pytestmark = pytest.mark.usefixtures("x64")

STEPS = 24
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((16, 8)), RNG.standard_normal((16, 3))
STARTS = {"w": RNG.standard_normal((4, 8, 3)), "b": RNG.standard_normal((4, 3))}
SPECS = {"w": P("x", None), "b": P()}
CLOSE = dict(rtol=1e-5, atol=1e-7)


def error(prediction, y):
    return (jnp.sqrt(1 + (prediction - y) ** 2)).mean()


def loss(params, x=X, y=Y):
    return error(x @ params["w"] + params["b"], y)


def row(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


@functools.cache
def on_one_device(make):
    """The parameters of a run from each start."""
    return jax.device_get(jax.vmap(lambda p: train(make(0.3), loss, p, STEPS)[0])(STARTS))


def mesh_of(devices, axis_type=AxisType.Auto):
    return jax.make_mesh((4,), ("x",), (axis_type,), devices=devices)


def mapped(function, devices, in_specs, out_specs):
    mesh = mesh_of(devices)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def sharded(tree, mesh):
    return jax.device_put(tree, NamedSharding(mesh, P("x")))


def assert_close(got, expected):
    chex.assert_trees_all_close(*jax.device_get((got, expected)), **CLOSE)


def state_specs(optimizer, state, specs):
    """Optax's recipe."""
    return optax.tree.map_params(
        optimizer, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
    )


@each(WITH_ADAM, quick=["irprop_plus"])
def test_vmap_over_starts_on_an_explicit_mesh(make, cpu_devices):
    if make.__name__ == "adam" and jax.__version_info__ < (0, 12):
        pytest.skip("the control fails inside this JAX's `scan`")
    expected = on_one_device(make)
    starts = sharded(STARTS, mesh_of(cpu_devices, AxisType.Explicit))
    got = jax.jit(jax.vmap(lambda p: train(make(0.3), loss, p, STEPS)[0]))(starts)
    assert_close(got, expected)
    assert not got["w"].sharding.is_fully_replicated


@each(WITH_ADAM, quick=["irprop_plus"])
def test_shard_map_with_a_run_on_each_device(make, cpu_devices):
    def run(starts):
        return row(train(make(0.3), loss, row(starts, 0), STEPS)[0], None)

    assert_close(mapped(run, cpu_devices, P("x"), P("x"))(STARTS), on_one_device(make))


def loss_of_shards(params, columns):
    return error(lax.psum(columns @ params["w"], "x") + params["b"], Y)


@each(WITH_ADAM, quick=["irprop_plus"])
def test_shard_map_with_sharded_parameters_and_optaxs_specs(make, cpu_devices):
    optimizer, params = make(0.3), row(STARTS, 0)
    state = optimizer.init(params)
    specs = SPECS, state_specs(optimizer, state, SPECS)
    assert len(jax.tree.leaves(specs[1])) == len(jax.tree.leaves(state))

    def step(params, state, columns):
        return stepper(optimizer, lambda p: loss_of_shards(p, columns))(params, state)

    step = mapped(step, cpu_devices, (*specs, P(None, "x")), specs)
    for _ in range(STEPS):
        params, state = jax.block_until_ready(step(params, state, X))
    assert_close(params, row(on_one_device(make), 0))


@each(["adam", "irprop_plus", "irprop_plus_full", "adpbp90b"], quick=())
def test_shard_map_around_a_whole_run_on_sharded_parameters(make, cpu_devices):
    def run(params, columns):
        return train(make(0.3), lambda p: loss_of_shards(p, columns), params, STEPS)[0]

    got = mapped(run, cpu_devices, (SPECS, P(None, "x")), SPECS)(row(STARTS, 0), X)
    assert_close(got, row(on_one_device(make), 0))


@each(["accelerated_rprop"])
def test_a_model_of_the_curvature_needs_an_init_that_sees_the_whole_parameters(make, cpu_devices):
    def run(w, columns):
        return train(make(), lambda w: error(lax.psum(columns @ w, "x"), Y), w, 1)[0]

    with pytest.raises(ValueError, match="Call `init` on the whole parameters"):
        mapped(run, cpu_devices, (P("x"), P(None, "x")), P("x"))(STARTS["w"][0], X)


@each(["accelerated_rprop"])
def test_shards_without_a_value_are_not_taken_for_runs(make, cpu_devices):
    def run(w):
        return make().update(w, make().init(w), w)[0]

    with pytest.raises(ValueError, match="Pass the loss as `value=`"):
        mapped(run, cpu_devices, P("x"), P("x"))(STARTS["w"][0])


@each(["adam", "irprop_plus", "irprop_plus_full"], quick=["irprop_plus"])
def test_shard_map_with_sharded_data_and_the_loss_of_one_device(make, cpu_devices):
    def run(params, x, y):
        # JAX sums the gradients of the devices, but not their losses.
        return train(make(0.3), lambda p: loss(p, x, y) / 4, params, STEPS)[0]

    got = mapped(run, cpu_devices, (P(), P("x"), P("x")), P())(row(STARTS, 0), X, Y)
    assert_close(got, row(on_one_device(make), 0))


def fit(x0, **options):
    result = rpropx.minimize(loss, x0, max_steps=300, history=True, **options)
    return result.params, result.success, result.history.value[:STEPS]


@functools.cache
def fits_on_one_device(name):
    expected = jax.device_get(jax.vmap(functools.partial(fit, optimizer=VARIANTS[name]()))(STARTS))
    assert expected[1].all()
    return expected


@slow
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharded_starts_of_minimize_equal_those_on_one_device(how, cpu_devices):
    expected = fits_on_one_device("accelerated_rprop")
    if how == "shard_map":
        got = mapped(jax.vmap(fit), cpu_devices, P("x"), P("x"))(STARTS)
    else:
        mesh = mesh_of(cpu_devices, AxisType.Auto if how == "auto" else AxisType.Explicit)
        with jax.set_mesh(mesh) if how == "explicit" else contextlib.nullcontext():
            got = jax.jit(jax.vmap(fit))(sharded(STARTS, mesh))
    assert not got[0]["w"].sharding.is_fully_replicated
    assert_close(got, expected)


HIDING_PLACES = {
    "loss": lambda rate: dict(fun=lambda x: (x - rate) ** 2),
    "optimizer": lambda rate: dict(optimizer=optax.adam(rate)),
    "validate": lambda rate: dict(validate=lambda x: (x - rate) ** 2, check_every=1),
}


@slow
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_runs_on_an_explicit_mesh_may_differ_only_in_a_closure(place, cpu_devices):
    @jax.vmap
    def fits(rate):
        options = dict(fun=lambda x: (x - 1) ** 2, optimizer=rpropx.irprop_plus(), max_steps=20)
        return rpropx.minimize(x0=0.0, **options | HIDING_PLACES[place](rate)).params

    rates = np.array([0.01, 0.03, 0.1, 0.3])
    got = fits(sharded(rates, mesh_of(cpu_devices, AxisType.Explicit)))
    assert len(np.unique(got)) == len(rates)
    assert_close(got, fits(rates))


@slow
def test_minimize_fits_the_data_of_each_device_from_one_start_with_one_bar(cpu_devices, capsys):
    def fit_mean(data):
        def spread(x):
            return ((x - data) ** 2).mean()

        result = rpropx.minimize(spread, 0.0, optimizer=rpropx.irprop_plus(), progress=True)
        return result.params[None]

    got = mapped(fit_mean, cpu_devices, P("x"), P("x"))(Y)
    np.testing.assert_allclose(got, Y.reshape(4, -1).mean(axis=1), rtol=1e-6)
    jax.effects_barrier()
    assert capsys.readouterr().err.count("\n") == 1


@slow
def test_progress_under_jit_on_several_devices(cpu_devices, capsys):
    def fit_mean(data):
        options = dict(args=(data,), optimizer=rpropx.irprop_plus(), progress=True)
        return rpropx.minimize(lambda x, data: ((x - data) ** 2).mean(), 0.0, **options)

    result = jax.jit(fit_mean)(sharded(Y, mesh_of(cpu_devices)))
    np.testing.assert_allclose(result.params, Y.mean(), rtol=1e-6)
    jax.effects_barrier()
    assert f"{result.steps}/{result.steps}" in capsys.readouterr().err


def test_minimize_refuses_shards_of_the_parameters(cpu_devices):
    def run(params, columns):
        return rpropx.minimize(
            loss_of_shards, params, args=(columns,), optimizer=optax.sgd(1)
        ).value

    with pytest.raises(ValueError, match="outside `shard_map`"):
        mapped(run, cpu_devices, (SPECS, P(None, "x")), P())(row(STARTS, 0), X)
