"""What surrounds a migration, shown on made-up layouts."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formats import FORMATS, through_msgpack, through_orbax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import OPTIMIZERS, bowl, start

import rpropx
from rpropx._upgrade import misfit
from rpropx._upgrade.fields import kept
from rpropx._upgrade.migrations import MIGRATIONS, current_version

QUICK_COMPILE = True


class Old(NamedTuple):
    origins: Any
    loss: Any
    rates: Any


class New(NamedTuple):
    origins: Any
    loss: Any
    log_rates: Any
    patience: Any
    version: Any


class OldWrapper(NamedTuple):
    inner_state: Any
    calls: Any


class NewWrapper(NamedTuple):
    inner_state: Any
    count: Any
    version: Any


def old_state(params):
    return Old(params, jnp.zeros(()) + 3, jnp.exp(jnp.arange(2.0)))


def init(params):
    zeros = jax.tree.map(jnp.zeros_like, params)
    return New(zeros, jnp.zeros(()), jnp.zeros(2), jnp.int32(7), jnp.int32(2))


def expected(params):
    return New(params, jnp.float32(3), jnp.arange(2.0), jnp.int32(7), jnp.int32(2))


def new_from_1(saved, like):
    same = kept(saved, like, "origins", "loss")
    assert saved["rates"].ndim == 1  # There are no batch axes.
    return like._replace(**same, log_rates=jnp.log(saved["rates"]))


def wrapper_from_1(saved, like):
    return like._replace(**kept(saved, like, "inner_state"), count=saved["calls"])


@pytest.fixture
def layouts(monkeypatch):
    monkeypatch.setattr(misfit, "STATE_CLASSES", (*misfit.STATE_CLASSES, New, NewWrapper))
    monkeypatch.setitem(MIGRATIONS, New, {1: new_from_1})
    monkeypatch.setitem(MIGRATIONS, NewWrapper, {1: wrapper_from_1})


def assert_close(got, expected):
    chex.assert_trees_all_equal_dtypes(got, expected)
    chex.assert_trees_all_close(*jax.device_get((got, expected)))


@pytest.mark.parametrize("store", FORMATS.values(), ids=list(FORMATS))
def test_an_old_layout_is_migrated_and_a_current_one_is_not(store, layouts):
    params = {"a": (jnp.ones(2), None), "b": jnp.ones(())}
    _, state = rpropx.upgrade(store((params, old_state(params))), (params, init(params)))
    assert_close(state, expected(params))
    later = state._replace(patience=jnp.int32(1))
    chex.assert_trees_all_equal(rpropx.upgrade(store(later), init(params)), later)


def test_batches(layouts):
    def batch(make):
        return jax.vmap(jax.vmap(make))(jnp.arange(24.0).reshape(2, 3, 4))

    saved = through_msgpack(batch(old_state))
    assert_close(rpropx.upgrade(saved, batch(init)), batch(expected))
    with pytest.raises(ValueError, match="batch"):
        rpropx.upgrade(saved, jax.vmap(init)(jnp.ones((5, 4))))


def test_a_wrapper_and_the_state_inside_it_both_migrate(layouts):
    saved = OldWrapper(old_state(start()), jnp.int32(5))
    like = NewWrapper(init(start()), jnp.int32(0), jnp.int32(2))
    got = rpropx.upgrade(through_msgpack(saved), like)
    assert_close(got, like._replace(inner_state=expected(start()), count=jnp.int32(5)))


def test_an_abstract_like_serves_unless_its_values_are_needed(layouts, monkeypatch):
    saved, like = through_msgpack(old_state(start())), jax.eval_shape(init, start())
    with pytest.raises(ValueError, match=r"without `jax\.eval_shape`"):
        rpropx.upgrade(saved, like)

    def self_contained(saved, like):
        return new_from_1(saved, like)._replace(patience=jnp.full_like(like.patience, 7))

    monkeypatch.setitem(MIGRATIONS, New, {1: self_contained})
    assert_close(rpropx.upgrade(saved, like), expected(start()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded(axis_type, layouts, cpu_devices):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=cpu_devices)
    x = jax.device_put(jnp.arange(8.0), NamedSharding(mesh, PartitionSpec("x")))
    got = rpropx.upgrade(through_orbax(old_state(jnp.arange(8.0))), init(x))
    assert got.origins.sharding.is_equivalent_to(x.sharding, 1)
    assert_close(got, expected(x))


def test_flax_nnx_boxes_are_hidden_from_a_migration(layouts):
    from flax import nnx

    def boxed(tree):
        return jax.tree.map(nnx.Variable, tree)

    got = rpropx.upgrade(through_orbax(boxed(old_state(start()))), boxed(init(start())))
    assert_close(got, boxed(expected(start())))


def test_misfits_of_an_old_layout(layouts):
    saved, like = through_msgpack(old_state(start())), init(start())
    for wrong, message in [
        ({"origins": start() | {"b": np.ones(5, "float32")}}, r"`1\.origins\.b`.*other shapes"),
        ({"rates": np.ones(3, "float32")}, r"`1\.log_rates`.*shape \(3,\)"),
        ({"rates": np.ones(2)}, "saved with `jax_enable_x64`"),
        ({"rates": None}, "lacks the field 'rates'.*another optimizer"),
        ({"version": 3}, "version 3 of New.*up to 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            rpropx.upgrade([None, saved | wrong], (None, like))
    with pytest.raises(ValueError, match=r"AdpBPState.*another optimizer"):
        rpropx.upgrade(through_msgpack(rpropx.adpbp90a().init(start())), like)


@pytest.mark.slow
def test_each_state_carries_the_version_that_its_migrations_lead_to():
    states = [make().init(1.0) for make in OPTIMIZERS.values()]
    states.append(rpropx.accumulate(rpropx.irprop_plus(), 2).init(1.0))
    states.append(rpropx.minimize(bowl, 1.0, optimizer=rpropx.irprop_plus(), max_steps=0).state)
    assert {type(state) for state in states} == set(misfit.STATE_CLASSES)
    for state in states:
        version = getattr(state, "version", np.int32(1))
        assert version.dtype == "int32" and version == current_version(type(state))
        assert sorted(MIGRATIONS.get(type(state), {})) == list(range(1, version))
