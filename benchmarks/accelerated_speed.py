"""An update of `accelerated_rprop`, beside `optax.scale_by_lbfgs`. Part of speed.py.

Its work depends on how its trials go. So both descend a real loss, whose gradient costs one pass.
"""

import jax
import jax.numpy as jnp
import numpy as np
import steps
import table

TREES = {
    "10 in one leaf": [(10,)],
    "30k in one leaf": [(173, 181)],
    "1M in a vector": [(1_000_003,)],
    "1.4M model": steps.MODEL,
    "10M in one leaf": [(3001, 3331)],
}
BATCHED, RUNS = [(60, 50)], 32
# The bases are refreshed more often at first, and later once in a burst.
WARM_UP, BURST = 40, 10


def loss(params, curvatures):
    """It is so ill-conditioned that no run comes to rest while it is timed."""
    return sum((h * x**4).sum() for x, h in zip(params, curvatures))


def descending(name, shapes, runs=None):
    """A function that makes one more step, in each of `runs` if that is given."""
    optimizer = steps.optimizers()[name]
    shapes = shapes if runs is None else [(runs, *shape) for shape in shapes]
    params, logs = (steps.random_tree(shapes, "float32", seed) for seed in range(2))
    curvatures = list(map(jnp.exp, logs))

    def step(params, state, curvatures):
        value, grads = jax.value_and_grad(loss)(params, curvatures)
        return steps.one_step(optimizer)(params, state, grads, value)

    init, step = (fn if runs is None else jax.vmap(fn) for fn in (optimizer.init, step))
    step, carry = steps.donating(step), jax.tree.map(jnp.copy, (params, init(params)))

    def call():
        nonlocal carry
        carry = jax.block_until_ready(step(*carry, curvatures))

    for _ in range(WARM_UP):
        call()
    return call


def main():
    print(table.header("Parameters", "`scale_by_lbfgs`, ms", "`accelerated_rprop`, ms", "Speed"))
    speeds = {}
    for title, shapes in TREES.items():
        calls = {name: descending(name, shapes) for name in ("scale_by_lbfgs", "accelerated_rprop")}
        peer, own = steps.median_seconds(calls, rounds=3, burst=BURST).values()
        speeds[title] = peer / own
        print(table.row(title, *(f"{1e3 * x:.3g}" for x in (peer, own)), peer / own), flush=True)

    calls = {runs: descending("accelerated_rprop", BATCHED, runs) for runs in (None, RUNS)}
    alone, batched = steps.median_seconds(calls, rounds=3, burst=BURST).values()
    print(
        f"\nUnder `vmap`, each of {RUNS} runs of {np.prod(BATCHED):,} parameters takes "
        f"{batched / RUNS / alone:.2f} times as long as a run alone."
    )
    return {"accelerated_rprop update, 1.4M (scale_by_lbfgs)": speeds["1.4M model"]}
