"""Which model of `accelerated_rprop` is the quickest, by the size of a network.

The problem is the Burgers PINN, with two hidden layers of growing width, in float32. The target is
the loss that the limited-memory model reaches within the budget, as a median of three starts. Each
figure is that model's seconds over the contender's, so above 1 is a win.

Run: python benchmarks/dense_sizes.py
"""

import curves
import jax
import race
import runs
import table
from problems import PROBLEMS
from problems.common import mlp_init

import rpropx

WIDTHS = 6, 9, 16, 32, 47
BUDGET = 2000
LIMITED = "limited-memory"
SETTINGS = {
    LIMITED: {"dense": False},
    "Dense from the start": {"dense": True},
    "One after the other": {"dense": True, "memory": 5},
}


def compare(width):
    problem = PROBLEMS["burgers_pinn"].make()._replace(init=mlp_init([2, width, width, 1]))
    starts = curves.starts(problem)
    contenders = {
        name: runs.one_evaluation_per_step(
            lambda _, settings=settings: rpropx.accelerated_rprop(**settings), problem, BUDGET
        )
        for name, settings in SETTINGS.items()
    }
    target = curves.median_curve(contenders[LIMITED], starts, BUDGET)[-1]
    evaluations = {name: evaluations_to(target, run, starts) for name, run in contenders.items()}
    seconds = race.seconds_to(evaluations, contenders, problem, rounds=1, most=BUDGET)
    ratios = [seconds[LIMITED] / seconds[name] for name in SETTINGS if name != LIMITED]
    return curves.size(starts[0]), seconds[LIMITED], *ratios


def evaluations_to(target, run, starts):
    """A miss is charged twice the budget. A dense step is dear, so a short run is tried first."""
    for limit in (BUDGET // 4, BUDGET):
        curve = curves.median_curve(run, starts, limit)
        if curve[-1] <= target:
            break
    return curves.evaluations_to(target, curve, miss=2 * BUDGET)


def main():
    print(table.machine(), "\n")
    print(table.header("Parameters", "Limited-memory, seconds", *list(SETTINGS)[1:]))
    for width in WIDTHS:
        print(table.row(*compare(width)), flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
