"""What each part of `accelerated_rprop` is worth, on the tuning problems.

Each figure is the best peer's evaluations over the variant's, as a geometric mean. A miss costs
twice the budget, which makes the mean jump when a run finds another local minimum, so the median
stands beside it. Run: python benchmarks/ablation.py
"""

import dataclasses
import functools

import jax
import numpy as np
import race
import table
from problems import PROBLEMS

import rpropx
from rpropx._accelerated.design import Design

VARIANTS = {
    "as shipped": (Design(), None),
    "no learned basis": (Design(first_refresh=1e9), None),
    "no sign rule: step sizes stay equal": (Design(eta_minus=1.0, eta_plus=1.0), None),
    "no division by the RMS gradient": (Design(square_decay=1.0), None),
    "no fade-in of the preconditioner": (Design(square_prior=0.0), None),
    "no smoothing of the gain": (Design(gain_decay=0.0), None),
    "a loose trust radius, 100 times the last step": (Design(radius_growth=100.0), None),
    "one secant pair": (Design(), 1),
}


def runner(problem, memory):
    def make(design):
        optimizer = rpropx.accelerated_rprop(memory=memory, bounds=problem.bounds)
        return optimizer.of(dataclasses.replace(optimizer.rule, variant=design))

    return race.one_evaluation_per_step(make, problem)


def main():
    rows = []
    for entry in [entry for entry in PROBLEMS.values() if not entry.held_out]:
        problem = entry.make()
        curves = [race.curve(run, problem) for run in race.peers(problem).values()]
        target = race.target_of(curves)
        best = min(race.evaluations_to(target, curve) for curve in curves)
        runners = {memory: runner(problem, memory) for _, memory in VARIANTS.values()}
        runs = [functools.partial(runners[m], setting=design) for design, m in VARIANTS.values()]
        rows.append([best / race.evaluations_to(target, race.curve(run, problem)) for run in runs])
        jax.clear_caches()
    print(table.header("Variant", "geometric mean", "median"))
    for cells in zip(VARIANTS, table.geometric_mean(rows), np.median(rows, 0)):
        print(table.row(*cells))


if __name__ == "__main__":
    main()
