"""The time of a training step with `minibatch_rprop`, over that with AdamW.

A step is one jitted call with donated arguments: the gradient, the update and its addition. The
timed steps come after the first window, and include their share of reviews and turns of the bases.

Run: python benchmarks/minibatch_speed.py
"""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import steps
import table

import rpropx

OPTIMIZERS = {
    "AdamW": optax.adamw(1e-3),
    "minibatch_rprop": rpropx.minibatch_rprop(),
    "basis=False": rpropx.minibatch_rprop(basis=False),
}
UNTIMED_STEPS = 100
ROUNDS, STEPS_PER_ROUND = 3, 80  # A round spans about one window.
BATCHES = 8


def network(rows):
    widths, rng = (784, 512, 512, 10), np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    params = [(rng.normal(0, a**-0.5, (a, b)), np.zeros(b)) for a, b in shapes]

    def loss(params, batch):
        (*hidden, (out, bias)), (x, labels) = params, batch
        for w, b in hidden:
            x = jax.nn.relu(x @ w + b)
        return optax.softmax_cross_entropy_with_integer_labels(x @ out + bias, labels).mean()

    def batch():
        return rng.standard_normal((rows, widths[0])), rng.integers(0, widths[-1], rows)

    return params, loss, batch


def embedding(rows):
    shape, rng = (100_000, 32), np.random.default_rng(0)

    def loss(vectors, batch):
        first, second, rating = batch
        return (((vectors[first] * vectors[second]).sum(1) - rating) ** 2).mean()

    def batch():
        return *rng.integers(0, shape[0], (2, rows)), rng.standard_normal(rows)

    return rng.normal(0, 0.1, shape), loss, batch


def training(optimizer, params, loss, batch):
    """A function that makes one more step."""

    @steps.donating
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params, batches = jax.tree.map(jnp.array, (params, [batch() for _ in range(BATCHES)]))
    carry, batches = (params, optimizer.init(params)), itertools.cycle(batches)

    def call():
        nonlocal carry
        carry = jax.block_until_ready(step(*carry, next(batches)))

    for _ in range(UNTIMED_STEPS):
        call()
    return call


def seconds_to_compile(optimizer, shapes):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    state, began = jax.eval_shape(optimizer.init, params), time.perf_counter()
    steps.donating(steps.one_step(optimizer)).lower(params, state, params, 0.0).compile()
    return time.perf_counter() - began


def main():
    print(table.machine(), "\n")
    _, *ours = OPTIMIZERS
    print(table.header("Training step", "AdamW, ms", *(f"{name} / AdamW" for name in ours)))
    for name, model in {
        "784-512-512-10 network, 1,024 rows": network(1024),
        "The same, 64 rows": network(64),
        "100,000 × 32 table, 256 pairs": embedding(256),
    }.items():
        calls = {label: training(optimizer, *model) for label, optimizer in OPTIMIZERS.items()}
        adamw, *seconds = steps.median_seconds(calls, ROUNDS, STEPS_PER_ROUND).values()
        print(table.row(name, 1e3 * adamw, *(x / adamw for x in seconds)), flush=True)

    shapes = steps.transformer(128, 14, 1000)
    print("\n" + table.header("Seconds to compile the update", *OPTIMIZERS))
    seconds = [seconds_to_compile(optimizer, shapes) for optimizer in OPTIMIZERS.values()]
    print(table.row(f"Transformer of {len(shapes)} leaves", *seconds))


if __name__ == "__main__":
    main()
