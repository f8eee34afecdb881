"""What each part of the limited-memory model is worth, on the larger tuning problems of the race.

A variant sets some of the library's constants so that one part has no effect. Each figure is the
best peer's evaluations over the variant's, as a geometric mean over all problems and seeds. A miss
costs twice the budget.

Run: python benchmarks/ablation.py [--seeds 7] [--cache DIR]
"""

import argparse
import contextlib
from unittest import mock

import curves
import jax
import jax.numpy as jnp
import numpy as np
import optax
import race
import table
from problems import PROBLEMS

import rpropx
from rpropx._accelerated import trial
from rpropx._accelerated.blocks import SMALL_PROBLEM
from rpropx._accelerated.limited import preconditioner, storage
from rpropx._core.optimizer import _compiled_update

VARIANTS = {
    "as shipped": {},
    "no learned basis": {(storage, "FIRST_REFRESH"): 1e9},
    "no sign rule": {(preconditioner, "_ETA_MINUS"): 1, (preconditioner, "_ETA_PLUS"): 1},
    "no division by the RMS gradient": {(preconditioner, "_SQUARE_DECAY"): 1},
    "a loose radius, 100 times the last step": {
        (trial, "_GROWTH"): 100,
        (trial, "_QUADRATIC_GROWTH"): 100,
    },
    "no cubic correction of the curvature": {(trial, "_CUBIC_LIMIT"): 1},
}
# These take too long to be run for every variant and seed.
TOO_SLOW = {"large_deblurring", "wide_relu_digits", "attention_digits", "softplus_convnet"}
TOO_SLOW |= {"wide_elu_autoencoder", "large_embeddings"}
CONSTANTS = list(dict.fromkeys(constant for changes in VARIANTS.values() for constant in changes))


def values_of(changes):
    return np.float32([changes.get(constant, getattr(*constant)) for constant in CONSTANTS])


def evaluations_to_target(contest):
    """A compiled function of a start and the constants' values, so that all variants share it."""
    problem, target = contest.problem, contest.targets[race.BUDGET].loss
    optimizer = rpropx.accelerated_rprop(dense=False, bounds=problem.bounds)

    def step(carry):
        params, state, count, _ = carry
        value, grads = jax.value_and_grad(problem.loss)(params)
        # The update's own `jit` would remember the constants of its first call.
        updates, state = _compiled_update.__wrapped__(optimizer.rule, grads, state, params, value)
        return optax.apply_updates(params, updates), state, count + 1, value <= target

    def unfinished(carry):
        _, _, count, arrived = carry
        return ~arrived & (count < race.BUDGET)

    def run(start, values):
        with contextlib.ExitStack() as stack:
            for (module, name), value in zip(CONSTANTS, values):
                stack.enter_context(mock.patch.object(module, name, value))
            carry = start, optimizer.init(start), 0, False
            _, _, count, arrived = jax.lax.while_loop(unfinished, step, carry)
        return jnp.where(arrived, count, race.MISS)

    return jax.jit(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", help="the default is most larger tuning problems")
    parser.add_argument("--seeds", type=int, default=7)
    parser.add_argument("--cache", help="a folder that keeps the peers' curves")
    arguments = parser.parse_args()
    rows = []
    tuning = [name for name, entry in PROBLEMS.items() if not entry.held_out]
    for name in arguments.problems or [name for name in tuning if name not in TOO_SLOW]:
        contest = race.contest(name, arguments.cache)
        if curves.size(contest.starts[0]) <= SMALL_PROBLEM:
            continue
        run, peer = evaluations_to_target(contest), contest.targets[race.BUDGET].evaluations
        for seed in range(arguments.seeds):
            start = contest.problem.init(jax.random.key(seed))
            rows.append([peer / int(run(start, values_of(c))) for c in VARIANTS.values()])
        jax.clear_caches()
    print(f"{len(rows)} runs of each variant\n")
    print(table.header("Variant", "Evaluations, best peer's over its"))
    for cells in zip(VARIANTS, table.geometric_mean(rows)):
        print(table.row(*cells))


if __name__ == "__main__":
    main()
