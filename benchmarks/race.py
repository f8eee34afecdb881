"""The rules of the race in convergence.py: its peers, its target, and how seconds are measured.

The target is the lowest loss that any peer reaches within the budget, eased by 1e-4 of the way
down. curves.py says what a run and a curve are.
"""

import functools
import time

import curves
import jax
import numpy as np
import optax
import options
import runs
from cache import cached
from curves import starts
from peers import scipy_solvers
from problems import PROBLEMS

BUDGET = 1000
MISS = 2 * BUDGET
ADAM_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def contest(name, cache=None):
    """The `curves.Contest` on a problem. Its one target is under the key `BUDGET`."""
    problem = PROBLEMS[name].make()
    peer_curves = cached(
        cache,
        f"{options.half_of(PROBLEMS[name])}/race/{runs.precision()}/{name}",
        lambda: {peer: curve(run, problem) for peer, run in peers(problem).items()},
    )
    target = curves.target_at(target_of(peer_curves.values()), peer_curves, miss=MISS)
    return curves.Contest(problem, starts(problem), {BUDGET: target}, peer_curves)


def one_evaluation_per_step(make_optimizer, problem, project=False):
    return runs.one_evaluation_per_step(make_optimizer, problem, BUDGET, project=project)


def scipy_lbfgsb(problem):
    example = starts(problem)[0]
    bounds = runs.flat_bounds(problem.bounds, curves.size(example))
    solver = functools.partial(scipy_solvers.lbfgsb, bounds=bounds)
    return functools.partial(runs.on_host(problem, example), solver=solver)


def peers(problem):
    """The contenders to beat. `optax.lbfgs` has no bounds, so there L-BFGS-B stands in for it."""
    adam = one_evaluation_per_step(optax.adam, problem, project=True)
    rprop = one_evaluation_per_step(optax.rprop, problem, project=True)
    is_free = problem.bounds is None
    return {
        **{f"adam {rate:g}": functools.partial(adam, setting=rate) for rate in ADAM_RATES},
        "optax.rprop": functools.partial(rprop, setting=0.01),
        "lbfgs": runs.optax_lbfgs(problem, BUDGET) if is_free else scipy_lbfgsb(problem),
    }


def curve(run, problem):
    return curves.median_curve(run, starts(problem), BUDGET)


def target_of(peer_curves):
    best = min(peer_curves, key=lambda curve: curve[-1])
    return best[-1] + 1e-4 * (best[0] - best[-1])


def evaluations_to(target, curve):
    """A contender that misses the target is charged twice the budget."""
    return curves.evaluations_to(target, curve, miss=MISS)


def seconds_to(evaluations, contenders, problem, rounds=3, most=BUDGET):
    """The median time of each run, cut off at its own count of evaluations. The runs alternate."""
    points = starts(problem)
    # A run whose curve came from the cache has not been compiled yet.
    for run in contenders.values():
        jax.block_until_ready(run(points[0], 1))
    times = {name: [] for name in contenders}
    for start in points * rounds:
        for name, run in contenders.items():
            limit = min(evaluations[name], most)
            started = time.perf_counter()
            jax.block_until_ready(run(start, limit))
            times[name].append((time.perf_counter() - started) * evaluations[name] / limit)
    return {name: float(np.median(seconds)) for name, seconds in times.items()}
