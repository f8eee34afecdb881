"""Data-parallel training with sharded parameters, on JAX's own runtime.

One device, or all the devices of this machine:

    python examples/distributed.py

Several processes, one command for each, with process ids from 0:

    python examples/distributed.py --coordinator 127.0.0.1:1234 --processes 2 --process-id 0

The loss is a mean over all the rows on all the devices, so every process sees the same value and
gradient, and takes the same backtracking decisions.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import rpropx


def loss(params, x, y):
    return ((jnp.tanh(x @ params["hidden"]) @ params["out"] - y) ** 2).mean()


def train(optimizer, steps):
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))

    def shard(array, *axes):
        """Each process puts only its own devices' pieces of the array on them."""
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    rng, width = np.random.default_rng(0), np.lcm(48, jax.device_count())
    inputs = rng.uniform(-1, 1, (10 * width, 4))
    data = shard(inputs, "devices"), shard(np.sin(3 * inputs[:, 0]) * inputs[:, 1], "devices")
    params = {
        "hidden": shard(rng.normal(0, 0.5, (4, width)), None, "devices"),
        "out": shard(rng.normal(0, 0.1, width), "devices"),
    }

    @jax.jit
    def step(params, state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state, value, state.undid

    state = optimizer.init(params)
    for i in range(steps):
        params, state, value, undid = step(params, state, *data)
        print(f"step {i:3} loss {float(value):.9e}{' undone' if undid else ''}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--coordinator", help="host:port of process 0, which listens only there")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
        )
    for make in (rpropx.irprop_plus, rpropx.accelerated_rprop):
        print(make.__name__)
        train(make(), options.steps)


if __name__ == "__main__":
    main()
