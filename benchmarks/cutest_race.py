"""Race `accelerated_rprop`, at its defaults, against SciPy on small CUTEst problems.

The peers are BFGS and L-BFGS-B, or with bounds only L-BFGS-B. A contender solves a problem when it
reaches the target within the budget, and a miss is charged twice the budget. The target lies a
small share of the way from the lowest loss that any contender finds to the loss at the start.
Use float64.
"""

import functools

import curves
import jax
import numpy as np
import optax
import runs
import table
from cache import cached
from peers import scipy_solvers
from problems import cutest

import rpropx

BUDGET = 3000
MISS = 2 * BUDGET
SHARES = 1e-6, 1e-9
OURS, BETTER_PEER = "accelerated_rprop", "The better peer"


def contest(name, cache=None):
    """The `curves.Contest` on a problem, with a target for each of `SHARES`.

    These targets know only the peers. `targets` also counts a contender that may have gone lower.
    """
    problem = cutest.load(name)
    start = problem.init()

    def compute():
        bounds = runs.flat_bounds(problem.bounds, start.size)
        solvers = {"L-BFGS-B": functools.partial(scipy_solvers.lbfgsb, bounds=bounds)}
        if bounds is None:
            solvers["BFGS"] = scipy_solvers.bfgs
        evaluate = _compiled(problem.loss)
        return {
            peer: curves.best_so_far(runs.trace(solver, evaluate, start, BUDGET).losses, BUDGET)
            for peer, solver in solvers.items()
        }

    peer_curves = cached(cache, f"cutest/{name}", compute)
    return curves.Contest(problem, [start], targets(peer_curves), peer_curves)


def targets(peer_curves, *other_curves):
    every_curve = np.array([*peer_curves.values(), *other_curves])
    lowest, first = every_curve.min(), every_curve[:, 0].max()
    losses = {share: lowest + share * (first - lowest) for share in SHARES}
    return {share: curves.target_at(loss, peer_curves, miss=MISS) for share, loss in losses.items()}


def our_curve(contest):
    """Step from Python, so that problems of one size share a compiled update."""
    evaluate, (x,) = _compiled(contest.problem.loss), contest.starts
    bounds = contest.problem.bounds
    state, losses = rpropx.accelerated_rprop(bounds=bounds).init(x), []
    for _ in range(BUDGET):
        value, grad = evaluate(x)
        x, state = _step(bounds, x, state, value, grad)
        losses.append(value)
    return curves.best_so_far(jax.device_get(losses), BUDGET)


@functools.lru_cache(maxsize=1)
def _compiled(loss):
    """The peers and ours run one after the other, and share this compiled function."""
    return jax.jit(jax.value_and_grad(loss))


@jax.jit
def _step(bounds, x, state, value, grad):
    update, state = rpropx.accelerated_rprop(bounds=bounds).update(grad, state, x, value=value)
    return optax.apply_updates(x, update), state


def evaluations(contest, ours, share):
    """Each contender's evaluations to the target. `ours` has our curve by name, or is empty."""
    target = targets(contest.curves, *ours.values())[share]
    counts = {
        name: curves.evaluations_to(target.loss, curve, miss=MISS)
        for name, curve in (ours | contest.curves).items()
    }
    return counts | {BETTER_PEER: target.evaluations}


def report(names, *, cache, peers_only):
    results = {share: {"Free": {}, "Bounded": {}} for share in SHARES}
    for name in names:
        this = contest(name, cache)
        bounds, ours = this.problem.bounds, {}
        if not peers_only:
            ours[OURS] = our_curve(this)
        for share, kinds in results.items():
            kinds["Free" if bounds is None else "Bounded"][name] = evaluations(this, ours, share)
    for share, kinds in results.items():
        print(
            f"CUTEst: the target lies {share:g} of the way from the lowest loss that any contender "
            f"finds to the loss at the start. The budget is {BUDGET:,} evaluations, and a miss is "
            f"charged {MISS:,}. BFGS takes no bounds.\n"
        )
        _print_table(kinds | {"All": kinds["Free"] | kinds["Bounded"]}, peers_only)


def _print_table(kinds, peers_only):
    columns = {kind: list(rows.values()) for kind, rows in kinds.items() if rows}
    print(table.header("", *(f"{kind} ({len(rows)})" for kind, rows in columns.items())))
    peers = ["BFGS", "L-BFGS-B", BETTER_PEER]
    for name in peers if peers_only else [OURS, *peers]:
        solved = [
            sum(row[name] <= BUDGET for row in rows) if all(name in row for row in rows) else ""
            for rows in columns.values()
        ]
        print(table.row(f"{name}: problems solved", *solved))
    if not peers_only:
        means = [
            table.geometric_mean([row[BETTER_PEER] / row[OURS] for row in rows])
            for rows in columns.values()
        ]
        print(table.row("Evaluations, the better peer's over ours (geometric mean)", *means))
        missed = [name for name, row in kinds["All"].items() if row[OURS] > BUDGET]
        print(f"\n`{OURS}` misses {', '.join(missed) or 'none'}.")
    print(flush=True)
