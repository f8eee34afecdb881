"""`upgrade` on today's states: every way to store one, and every way not to fit."""

import collections

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import freeze
from flax.training.train_state import TrainState
from formats import FORMATS, through_msgpack, through_orbax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import KERNELS, OPTIMIZERS, bowl, each, start

import rpropx
from rpropx._upgrade.migrations import current_version

QUICK_COMPILE = True
every_format = pytest.mark.parametrize("store", FORMATS.values(), ids=list(FORMATS))
Pair = collections.namedtuple("Pair", "second first")


def filled(tree):
    """`tree` with other contents in each array, as if it had been trained."""
    rng = np.random.default_rng(0)

    def fill(path, x):
        if "version" in jax.tree_util.keystr(path) or not eqx.is_array(x):
            return x
        if x.dtype == bool:
            return ~x
        real, imag = rng.uniform(1, 99, (2, *x.shape))
        return jnp.asarray(np.asarray(real + 1j * imag if x.dtype.kind == "c" else real, x.dtype))

    return jax.tree.map_with_path(fill, tree)


def zeros(shapes):
    """NumPy zeros for an abstract tree, with today's version in each state that has one."""
    if hasattr(shapes, "version"):
        rest = zeros(shapes._asdict())
        return type(shapes)(**rest | {"version": np.int32(current_version(type(shapes)))})
    return jax.tree.map(
        lambda x: zeros(x) if hasattr(x, "version") else np.zeros(x.shape, x.dtype),
        shapes,
        is_leaf=lambda x: hasattr(x, "version"),
    )


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        assert isinstance(x, jax.Array) == isinstance(y, jax.Array)
        np.testing.assert_array_equal(x, y, strict=True)


def assert_restores(like, store):
    state = filled(like)
    assert_same(rpropx.upgrade(store(state), like), state)


def odd_params():
    return {
        "half": jnp.ones((2, 2), "bfloat16"),
        "complex": jnp.ones(2, "complex64"),
        "numbered": {10: jnp.ones(1), 2: jnp.ones(1)},
        "long list": [jnp.ones(1)] * 11,
        "nested": (Pair(jnp.ones(2), jnp.ones(2)), None, (), {}, [jnp.ones(())]),
        "frozen": freeze({"value": jnp.ones(2)}),
        "count": jnp.array(3),
    }


@every_format
def test_every_optimizer_with_odd_parameters(store):
    params = odd_params()
    states = {name: make(bounds=(-2, 2)).init(params) for name, make in OPTIMIZERS.items()}
    assert_restores((params, states), store)


@every_format
def test_chains_and_wrappers(store):
    ours = rpropx.irprop_plus()
    groups = {0: rpropx.accelerated_rprop(), 1: optax.adam(0.1), 2: rpropx.minibatch_rprop()}
    optimizers = [
        optax.chain(optax.clip(1), optax.scale_by_adam(), ours),
        optax.partition(groups, {"w": 0, "b": 1}),
        optax.masked(ours, {"w": True, "b": False}),
        optax.inject_hyperparams(rpropx.adpbp90a)(),
        optax.MultiSteps(ours, 2),
        optax.apply_if_finite(ours, 3),
        optax.flatten(ours),
        rpropx.accumulate(rpropx.with_value(ours, bowl), 2),
        rpropx.accumulate(optax.sgd(0.1), 2),
        optax.sgd(0.1),
    ]
    if store is not through_msgpack:  # Flax cannot write its OrderedDict.
        optimizers.append(optax.named_chain(("z", optax.scale_by_adam()), ("a", ours)))
    assert_restores([optimizer.init(start()) for optimizer in optimizers], store)


@every_format
def test_a_batch_of_states(store):
    params = jnp.ones((3, 2))
    assert_restores([jax.vmap(make().init)(params) for make in OPTIMIZERS.values()], store)


@pytest.mark.parametrize("store", [through_orbax, through_msgpack])
def test_train_state(store):
    like = TrainState.create(apply_fn=None, params=start(), tx=rpropx.irprop_minus())
    stepped = like.apply_gradients(grads=start())
    assert_same(rpropx.upgrade(store(stepped), like), stepped)
    # The count is a Python number until it has been through `jit`.
    compiled = jax.jit(lambda state: state)(stepped)
    assert rpropx.upgrade(store(compiled), like).step == 1
    assert rpropx.upgrade(store(stepped), compiled).step.dtype == "int32"


def test_equinox():
    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    like = model, rpropx.accelerated_rprop().init(eqx.filter(model, eqx.is_array))
    trained = filled(like)
    for saved in (trained, through_orbax(eqx.filter(trained, eqx.is_array))):
        assert eqx.tree_equal(rpropx.upgrade(saved, like), trained)


def test_flax_nnx():
    from flax import nnx

    model = nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
    like = nnx.Optimizer(model, rpropx.accelerated_rprop(), wrt=nnx.Param)
    trained = filled(like)
    with_boxes = through_orbax(nnx.state(trained))
    for saved in (with_boxes, through_msgpack(nnx.to_pure_dict(nnx.state(trained)))):
        assert_same(rpropx.upgrade(saved, like), trained)
        assert_same(rpropx.upgrade(saved, nnx.state(like)), nnx.state(trained))
    plain = rpropx.accelerated_rprop().init(nnx.state(model, nnx.Param))
    chex.assert_trees_all_equal(
        *map(jax.tree.leaves, (rpropx.upgrade(with_boxes["opt_state"], plain), trained.opt_state))
    )


def test_random_keys_and_other_data_beside_the_state():
    key = jax.random.key(7)
    like = {"key": jax.random.key(0), "losses": np.zeros(2), "note": "", "rate": 0.0}
    saved = {"key": key, "losses": np.array([0.1, 0.2]), "note": "good", "rate": 0.1}
    keys = through_orbax({"key": key})["key"], np.asarray(jax.random.key_data(key))
    for stored in keys:
        got = rpropx.upgrade(saved | {"key": stored}, like)
        assert got["key"] == key and (got["note"], got["rate"]) == ("good", 0.1)
        np.testing.assert_array_equal(got["losses"], saved["losses"], strict=True)


@each(KERNELS)
def test_a_current_state_passes_through_an_abstract_like(make):
    state = filled(make().init(start()))
    for like in (make().init(start()), jax.eval_shape(make().init, start())):
        got = rpropx.upgrade(state, like)
        assert all(x is y for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(state)))
        assert_same(rpropx.upgrade(through_msgpack(state), like), state)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_the_result_is_sharded_as_like_is(axis_type, cpu_devices):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=cpu_devices)
    optimizer, plain = rpropx.adpbp90a(), jnp.ones((8, 2))
    x = jax.device_put(plain, NamedSharding(mesh, PartitionSpec("x")))
    like, state = optimizer.init(x), filled(optimizer.init(plain))
    saved = through_orbax(state)  # Each array is tied to the first device.

    def check(like):
        got = rpropx.upgrade(saved, like)
        assert got.velocities.sharding.is_equivalent_to(x.sharding, 2)
        assert_same(got, state)
        return got

    optimizer.update(x, check(like), x, value=1.0)
    check(jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype, sharding=y.sharding), like))
    if axis_type == AxisType.Explicit:
        with jax.set_mesh(mesh):
            check(jax.eval_shape(optimizer.init, x))
    back = rpropx.upgrade(through_orbax(check(like)), optimizer.init(plain))
    assert len(back.velocities.devices()) == 1


def run_state(optimizer, params, **options):
    """A `RunState` as `minimize` returns it, without the cost of compiling a run."""
    shapes = jax.eval_shape(
        lambda x: rpropx.minimize(bowl, x, optimizer=optimizer, **options).state, params
    )
    return jax.tree.map(jnp.asarray, zeros(shapes))


TREE = {"a": (jnp.ones(2, "bfloat16"), None), "b": [Pair(jnp.ones(3), jnp.ones(1, "complex64"))]}
RUNS = {
    "an array": (rpropx.accelerated_rprop(), jnp.ones(2), {}),
    "a tree": (rpropx.irprop_minus(), TREE, {}),
    "the bounds of minimize": (rpropx.irprop_plus(), start(), {"bounds": (0, 1)}),
    "adam": (optax.adam(0.1), TREE, {}),
    "no state": (optax.sgd(0.1), start(), {}),
    "groups": (
        optax.partition({0: rpropx.irprop_minus(), 1: optax.adam(0.1)}, {"a": 0, "b": 1}),
        TREE,
        {},
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "a tree" else pytest.mark.slow) for name in RUNS],
)
def test_run_state(name):
    optimizer, params, options = RUNS[name]
    like = run_state(optimizer, params, **options)
    state = filled(like)
    for store in FORMATS.values():
        saved = store({"run": state})
        assert_same(rpropx.upgrade(saved, {"run": like})["run"], state)
        assert_same(rpropx.upgrade(saved["run"], optimizer.init(params)), state)


def test_run_state_whose_optimizer_does_not_show_the_containers():
    params, optimizer = (jnp.ones(2), jnp.ones(3)), optax.flatten(rpropx.irprop_minus())
    state = filled(run_state(optimizer, params))
    assert_same(rpropx.upgrade(state, optimizer.init(params)), state)
    with pytest.raises(ValueError, match="Pass a `RunState`"):
        rpropx.upgrade(through_msgpack(state), optimizer.init(params))


def test_run_state_of_other_parameters():
    optimizer = rpropx.irprop_minus()
    saved = through_msgpack(run_state(optimizer, [jnp.ones(2)]))
    with pytest.raises(ValueError, match=r"`opt_state\.packed\.0`.*other shapes"):
        rpropx.upgrade(saved, optimizer.init([jnp.ones(3)]))


@each(KERNELS)
def test_other_parameters(make):
    saved, init = through_msgpack(make().init(start())), make().init
    for like, message in [
        (start() | {"w": jnp.ones((3, 4))}, r"\.w`: it has shape \(4, 3\).*other shapes"),
        (start() | {"w": jnp.ones((4, 3), "complex64")}, r"\.w`: it has dtype float32.*complex64"),
        (start() | {"more": jnp.ones(1)}, r"\.more`: it has nothing.*tree of parameters"),
        ({"w": start()["w"]}, r"entries \(b, w\).*entries \(w\).*tree of parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            rpropx.upgrade(saved, jax.eval_shape(init, like))
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        rpropx.upgrade(jax.tree.map(lambda x: np.stack([x, x]), saved), init(start()))


@each(KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_another_x64(make, dtype, configure):
    def fresh(wide):
        configure(jax_enable_x64=wide)
        return jax.eval_shape(make().init, np.ones(2, dtype))

    wide, narrow = fresh(True), fresh(False)
    if jax.tree.leaves(wide) == jax.tree.leaves(narrow):
        assert dtype == "float32"  # This state holds no loss, so it is the same either way.
        return
    with pytest.raises(ValueError, match="saved with `jax_enable_x64`"):
        rpropx.upgrade(zeros(wide), narrow)
    with pytest.raises(ValueError, match="without `jax_enable_x64`"):
        rpropx.upgrade(zeros(narrow), fresh(True))


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (rpropx.irprop_plus(), rpropx.irprop_plus(bounds=(0, 1)), "`bounds`"),
        (rpropx.accelerated_rprop(memory=3), rpropx.accelerated_rprop(memory=4), "`memory`"),
        (rpropx.accelerated_rprop(), rpropx.accelerated_rprop(dense=False), "`dense`"),
        (rpropx.irprop_plus(), rpropx.irprop_plus_full(), "RpropState.*another optimizer"),
        (rpropx.adpbp90a(), rpropx.accelerated_rprop(), "AdpBPState.*another optimizer"),
        (rpropx.minibatch_rprop(), optax.scale_by_adam(), "MinibatchState.*another optimizer"),
        (rpropx.irprop_plus(), optax.chain(rpropx.irprop_plus()), "other wrappers"),
        (rpropx.irprop_plus(), rpropx.accumulate(rpropx.irprop_plus(), 2), "AccumulateState"),
        (rpropx.irprop_plus(), optax.sgd(0.1), "nothing.*another optimizer"),
    ],
)
def test_other_optimizers_and_settings(one, other, message):
    states = one.init(start()), other.init(start())
    for saved, like in (states, states[::-1]):
        for store in (through_msgpack, FORMATS["live"]):
            with pytest.raises(ValueError, match=message):
                rpropx.upgrade(store(saved), like)


def test_remainders_of_half_precision_are_not_dropped():
    half, single = (rpropx.minibatch_rprop().init(start(d)) for d in ("bfloat16", "float32"))
    for saved, like in ((half, single), (single, half)):
        with pytest.raises(ValueError, match=r"`remainders\..*parameters of the dtype"):
            rpropx.upgrade(through_msgpack(saved), like)


@each(KERNELS)
def test_a_newer_release(make):
    like = make().init(start())
    saved = through_msgpack(like) | {"version": np.int32(99), "novelty": np.ones(2)}
    with pytest.raises(ValueError, match=r"version 99 .* newer release"):
        rpropx.upgrade(saved, like)


def test_mistakes():
    optimizer = rpropx.irprop_plus()
    state = optimizer.init(start())
    with pytest.raises(TypeError, match=r"init\(params\)"):
        rpropx.upgrade(state, optimizer)
    with pytest.raises(TypeError, match="Read it first"):
        rpropx.upgrade("checkpoint.msgpack", state)
    for saved in (None, {}, 1.0, (start(), state)):
        with pytest.raises(ValueError, match="same part of both"):
            rpropx.upgrade(saved, state)
    with pytest.raises(ValueError, match="damaged"):
        rpropx.upgrade(state._asdict() | {"version": np.array([1, 2])}, state)
    with pytest.raises(ValueError, match="dtype float32 where `like` has int32"):
        rpropx.upgrade({"step": 0.5}, {"step": 0})
