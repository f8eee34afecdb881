"""The runs whose checkpoints are kept in data/0.1.0, and the script that wrote them.

Only the public interface is used, so the same code runs on that release and on today's:

    PYTHONPATH=<a checkout of the release> python tests/released_runs.py <a new folder>

The files record these very runs, so a run may be added for a later release, but never changed.
"""

import functools
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import rpropx

STEPS = 5  # A continuation is short, because these rules amplify another machine's rounding.

# Much of a state is read only after a setback, so each run goes on in several ways. These numbers
# are added to the first loss, and multiply the first gradient.
SETBACKS = {"none": (0, 1), "a higher loss": (100, -1), "NaN": (np.nan, np.nan)}

SHAPES = {
    "small": {"w": (3, 2), "b": (2,), "s": ()},
    # Above 128 parameters each matrix has its own bases, and a long axis has a partial one.
    "large": {"w": (36, 3), "v": (5, 4), "b": (3,), "s": ()},
}


def loss(params, tilt=0.0):
    """A curved valley, whose floor leaves the box (-1, 0.9) in some coordinates."""
    x = ravel_pytree(params)[0]
    goal = 1.3 * jnp.sin(1.0 + 2 * jnp.arange(x.size)) + tilt
    return ((x - goal) ** 2 * (1 + x**2)).sum() + 3 * ((x - jnp.roll(x, 1) - goal) ** 2).sum()


def first_params(size):
    def leaf(shape):
        return jnp.float32(0.6 * np.cos(3.0 * np.arange(np.prod(shape)) + len(shape))).reshape(
            shape
        )

    return {name: leaf(shape) for name, shape in SHAPES[size].items()}


class Training:
    """A loop of updates. Its checkpoint is `(params, state)`."""

    def __init__(self, make, saved_after, size="small", dtype="float32", noise=0.0):
        self.make, self.saved_after, self.noise = make, saved_after, noise
        self.size, self.dtype = size, dtype

    def fresh(self):
        params = first_params(self.size)
        params["b"] = params["b"].astype(self.dtype)
        return params, self.make().init(params)

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, params, state, count, setback):
        value, grads = jax.value_and_grad(loss)(params, self.noise * jnp.sin(2.0 * count))
        grads = jax.tree.map(lambda g: (g * setback[1]).astype(g.dtype), grads)
        updates, state = self.make().update(
            grads, state, params, value=value + setback[0], weight=1 + count % 3
        )
        return optax.apply_updates(params, updates), state

    def checkpoint(self):
        run = self.fresh()
        for count in range(self.saved_after):
            run = self.step(*run, count, np.float32(SETBACKS["none"]))
        return run

    def continued(self, run, setback):
        """The checkpoint after each further step."""
        for i in range(STEPS):
            numbers = np.float32(SETBACKS["none" if i else setback])
            run = self.step(*run, self.saved_after + i, numbers)
            yield run

    def paths(self, run):
        """The coordinates after each further step, for each setback."""
        return np.array([[flat(x) for x, _ in self.continued(run, s)] for s in SETBACKS])


class Minimizing:
    """A call of `minimize` that ran out of steps. Its checkpoint is the `RunState`."""

    def __init__(self, make, saved_after, bounds=None):
        self.make, self.saved_after, self.bounds = make, saved_after, bounds

    def fresh(self):
        return self.make().init(first_params("small"))

    def result(self, steps, **options):
        options |= dict(optimizer=self.make(), bounds=self.bounds, max_steps=steps)
        return rpropx.minimize(loss, first_params("small"), **options)

    def checkpoint(self):
        return self.result(self.saved_after).state

    def paths(self, state):
        """The last and the best point of calls of several lengths."""
        results = [self.result(steps, state=state) for steps in (0, 1, STEPS)]
        return np.array([[flat(r.state.current), flat(r.params)] for r in results])


def flat(params):
    return np.concatenate([np.ravel(leaf).astype("float32") for leaf in jax.tree.leaves(params)])


CLASSIC = ["rprop_minus", "rprop_plus", "irprop_minus", "irprop_plus", "irprop_plus_full"]
CLASSIC += ["adpbp90a", "adpbp90b"]

RUNS = {}
for box, bounds in {"free": None, "bounded": (-1, 0.9)}.items():
    for name in CLASSIC:
        rate = 0.01 if "adpbp" in name else 0.1
        RUNS[f"{name}-{box}"] = Training(
            functools.partial(getattr(rpropx, name), rate, bounds=bounds), 5
        )
    for size in SHAPES:
        RUNS[f"accelerated_rprop-{size}-{box}"] = Training(
            functools.partial(rpropx.accelerated_rprop, 0.002, bounds=bounds), 9, size
        )
    # The second window closes two steps later. Only a half-precision leaf has a remainder.
    RUNS[f"minibatch_rprop-{box}"] = Training(
        functools.partial(rpropx.minibatch_rprop, 0.05, bounds=bounds), 147, "small", "bfloat16", 1
    )
# It is saved after two of the three chunks of a pass.
RUNS["accumulate"] = Training(lambda: rpropx.accumulate(rpropx.adpbp90a(0.01), 3), 14, noise=0.1)
# These two are saved just after a step uphill, so that the best point is not the last one.
RUNS["minimize-default"] = Minimizing(rpropx.accelerated_rprop, 12)
RUNS["minimize-bounded"] = Minimizing(lambda: rpropx.irprop_plus(0.3), 9, bounds=(-1, 0.9))


def write(folder):
    import orbax.checkpoint as ocp
    from flax import serialization

    folder.mkdir()
    checkpoints = {name: run.checkpoint() for name, run in RUNS.items()}
    (folder / "runs.msgpack").write_bytes(serialization.to_bytes(checkpoints))
    result = RUNS["minimize-bounded"].result(RUNS["minimize-bounded"].saved_after, history=True)
    (folder / "runs.pickle").write_bytes(pickle.dumps(checkpoints))
    (folder / "result.pickle").write_bytes(pickle.dumps(result))
    with tempfile.TemporaryDirectory() as scratch:
        with ocp.StandardCheckpointer() as checkpointer:
            # For JAX arrays Orbax would record the device, and ask for it again on any machine.
            checkpointer.save(Path(scratch) / "runs", jax.device_get(checkpoints))
        for marker in Path(scratch).glob("runs/commit_success.txt"):
            marker.write_text("")  # Orbax notes the folder's path here, and never reads it.
        shutil.make_archive(str(folder / "runs.orbax"), "zip", Path(scratch) / "runs")
    paths = {name: run.paths(checkpoints[name]) for name, run in RUNS.items()}
    np.savez_compressed(folder / "continuations.npz", **paths)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
