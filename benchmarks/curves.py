"""What the full-batch benchmarks measure, and how they compare two contenders.

A *run* is a function `run(start, limit)` that returns the loss at each of up to `limit` evaluations
of the loss and its gradient. A contender's *curve* is its best loss after each evaluation, as a
median over the starts.
"""

from typing import NamedTuple

import jax
import numpy as np
from problems.common import Problem

SEEDS = 3


class Target(NamedTuple):
    """A loss to reach, the peer that reaches it first, and the evaluations that it needs."""

    loss: float
    peer: str
    evaluations: int


class Contest(NamedTuple):
    """All that a contender needs to measure itself against the peers on one problem.

    Each benchmark says what the keys of its `targets` are. `curves` has the peers' curves by name.
    """

    problem: Problem
    starts: list
    targets: dict[float, Target]
    curves: dict[str, np.ndarray]


def starts(problem):
    return [problem.init(jax.random.key(seed)) for seed in range(SEEDS)]


def size(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def best_so_far(losses, length):
    """The lowest finite loss after each evaluation. A run that ends early keeps its best."""
    losses = np.asarray(losses, float)[:length]
    padded = np.full(length, np.inf)
    padded[: len(losses)] = np.where(np.isfinite(losses), losses, np.inf)
    return np.minimum.accumulate(padded)


def median_curve(run, starts, length):
    return np.median([best_so_far(run(start, length), length) for start in starts], axis=0)


def evaluations_to(loss, curve, *, miss):
    """The evaluations that `curve` needs to reach `loss`, or the charge `miss` if it never does."""
    return int(np.argmax(curve <= loss)) + 1 if curve[-1] <= loss else miss


def target_at(loss, curves, *, miss):
    evaluations = {peer: evaluations_to(loss, curve, miss=miss) for peer, curve in curves.items()}
    best = min(evaluations, key=evaluations.get)
    return Target(loss=float(loss), peer=best, evaluations=evaluations[best])
