"""`minibatch_rprop` on inputs that nobody has standardized, beside AdamW at its usual rate.

Run: python benchmarks/raw_inputs.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import table
from problems.common import mlp, mlp_init
from sklearn import datasets

import rpropx

BATCH, SEEDS = 64, 3
OPTIMIZERS = {
    "minibatch_rprop": rpropx.minibatch_rprop(),
    "`basis=False`": rpropx.minibatch_rprop(basis=False),
    "AdamW at 0.001": optax.adamw(1e-3),
}


def scores(optimizer, loss, params, data, *, score, budgets):
    """The median over seeds of `score(params)`, after each number of steps in `budgets`."""

    @jax.jit
    def train(params, state, key, first, last):
        def step(number, carry):
            params, state = carry
            rows = jax.random.randint(jax.random.fold_in(key, number), (BATCH,), 0, len(data[0]))
            grads = jax.grad(loss)(params, *(column[rows] for column in data))
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(first, last, step, (params, state))

    def run(seed):
        trained, state = params, optimizer.init(params)
        for first, last in zip([0, *budgets], budgets):
            trained, state = train(trained, state, jax.random.key(seed), first, last)
            yield score(trained)

    return np.median([list(run(seed)) for seed in range(SEEDS)], axis=0)


def mixed_scales():
    """A linear fit with four outputs, whose eight features have scales from 0.001 to 1,000."""
    rng, budgets = np.random.default_rng(0), [4_000, 20_000, 100_000]
    standard, noise = rng.standard_normal((4000, 8)), 0.1 * rng.standard_normal((4000, 4))
    x = jnp.float32(standard * np.logspace(-3, 3, 8))
    y = jnp.float32(standard @ rng.standard_normal((8, 4)) + noise)

    def loss(weights, x, y):
        return ((x @ weights - y) ** 2).mean()

    def over_noise(weights):
        return loss(weights, x, y) / noise.var()

    print(table.header("Training loss over the noise, after steps", *map("{:,}".format, budgets)))
    for name, optimizer in OPTIMIZERS.items():
        row = scores(optimizer, loss, jnp.zeros((8, 4)), (x, y), score=over_noise, budgets=budgets)
        print(table.row(name, *row))


def raw_pixels():
    """A classifier of the digits, with pixels from 0 to 255, after 4,000 steps."""
    pixels, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = jnp.float32(pixels[order] * 255 / 16), jnp.int32(labels[order])
    training, (held_x, held_y) = (x[:1200], y[:1200]), (x[1200:], y[1200:])

    def loss(params, x, y):
        logits = mlp(params, x, jax.nn.relu)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def held_out(params):
        is_wrong = mlp(params, held_x, jax.nn.relu).argmax(axis=1) != held_y
        return loss(params, held_x, held_y), 100 * is_wrong.mean()

    print(table.header("Raw pixels", "Held-out loss", "Held-out errors, %"))
    params = mlp_init([64, 64, 10])(jax.random.key(0))
    for name, optimizer in OPTIMIZERS.items():
        (row,) = scores(optimizer, loss, params, training, score=held_out, budgets=[4000])
        print(table.row(name, *row))


if __name__ == "__main__":
    mixed_scales()
    print()
    raw_pixels()
