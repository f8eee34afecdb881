"""Parameters sharded over four host devices."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import LIGHT, matrix, slow

import rpropx

QUICK_COMPILE = True
SPECS = {
    "w": PartitionSpec("x", "y"),
    "b": PartitionSpec(("x", "y")),
    "long": PartitionSpec("x", None),
}
SPECS["s"] = PartitionSpec()
SHAPES = {"w": (8, 6), "b": (8,), "long": (300, 4), "s": ()}


def loss(params):
    return sum(((x - 0.7) ** 2 * (1 + x**2)).sum() for x in params.values())


@matrix(
    "axis_type, bounds",
    [(AxisType.Explicit, (-2, 0.9)), (AxisType.Explicit, None), (AxisType.Auto, None)],
    quick=["irprop_plus"],
    in_every_case=LIGHT,  # The test of `minimize` below has `accelerated_rprop` in the others.
)
def test_sharded_run_equals_one_device(make, axis_type, bounds, x64, cpu_devices):
    rng, optimizer = np.random.default_rng(0), make(0.1, bounds=bounds)
    plain = {name: jnp.array(rng.uniform(-1, 0.9, shape)) for name, shape in SHAPES.items()}

    @jax.jit
    def step(params, state, value, grads):
        updates, state = optimizer.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    def run(params):
        state = first = optimizer.init(params)
        for _ in range(10):
            params, state = step(params, state, *jax.jit(jax.value_and_grad(loss))(params))
        return params, first, state

    expected, _, expected_state = run(plain)
    expected_sizes = rpropx.step_sizes(expected_state)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=cpu_devices)
    with jax.set_mesh(mesh):
        sharded = {n: jax.device_put(x, NamedSharding(mesh, SPECS[n])) for n, x in plain.items()}
        params, first, state = run(sharded)
        for tree in (params, first[0], state[0], rpropx.step_sizes(state)):
            for name, x in tree.items():
                assert x.sharding.is_equivalent_to(sharded[name].sharding, x.ndim)
        for before, after in zip(jax.tree.leaves(first), jax.tree.leaves(state)):
            if before.shape[-2:] == SHAPES["long"]:  # No copy of the large leaf is replicated.
                assert not before.sharding.is_fully_replicated
                assert not after.sharding.is_fully_replicated
        sizes = rpropx.step_sizes(state)
        text = step.lower(params, state, 1.0, params).compile().as_text()
    chex.assert_trees_all_close(*jax.device_get((params, expected)), rtol=1e-6)
    chex.assert_trees_all_close(*jax.device_get((sizes, expected_sizes)), rtol=1e-4)
    if make.local:
        assert not re.search("all-reduce|all-gather|all-to-all|collective-permute", text)


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_minimize_without_a_mesh_context(axis_type, cpu_devices):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=cpu_devices)
    x0 = {n: jax.device_put(jnp.zeros(s), NamedSharding(mesh, SPECS[n])) for n, s in SHAPES.items()}
    result = rpropx.minimize(loss, x0, history=True)
    assert result.success and result.value < 1e-8
    assert result.params["w"].sharding.is_equivalent_to(x0["w"].sharding, 2)
