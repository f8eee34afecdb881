"""A run saved with Orbax halfway and restored in a new process goes on bit for bit."""

import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from support import ONE_MODEL, OPTIMIZERS, rosenbrock, slow, train

QUICK_COMPILE = True
HALF = 60


def loss(params):
    return rosenbrock(params["w"].ravel()) + jnp.abs(params["z"] - 1j) ** 2


@jax.jit
def run_half(runs):
    return {
        name: train(optimizer(name), loss, params, HALF, state)[:2]
        for name, (params, state) in runs.items()
    }


def optimizer(name):
    return OPTIMIZERS[name](bounds=(-2, 2))


def beginnings():
    params = {"w": jnp.linspace(-1, 1, 160).reshape(40, 4), "z": jnp.ones((), "complex64")}
    # At this size `accelerated_rprop` has both of its models.
    return {name: (params, optimizer(name).init(params)) for name in ONE_MODEL}


def save(path, runs):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, runs)


def restore(path):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, beginnings())


@slow
def test_resumes_in_a_new_process(tmp_path, cpu_devices):
    # On a GPU each process tunes its own kernels, which then round differently.
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    halfway = run_half(beginnings())
    save(tmp_path / "halfway", halfway)
    with subprocess.Popen([sys.executable, __file__, str(tmp_path)], env=env) as child:
        expected = run_half(halfway)
    assert child.returncode == 0
    chex.assert_trees_all_equal(*jax.device_get((restore(tmp_path / "end"), expected)))


def test_states_without_anything_to_train_can_be_saved(tmp_path):
    params = {"empty": jnp.zeros(0), "count": jnp.array(1)}
    states = {name: optimizer(name).init(params) for name in OPTIMIZERS}
    save(tmp_path / "states", states)
    with ocp.StandardCheckpointer() as checkpointer:
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "states", states), states)


if __name__ == "__main__":
    import conftest  # noqa: F401  (the same devices)

    folder = Path(sys.argv[1])
    save(folder / "end", run_half(restore(folder / "halfway")))
