"""Race `accelerated_rprop`, at its defaults, against the best peer on each problem.

The peers are six Adams, `optax.lbfgs` and `optax.rprop`: see race.py. A figure is the best peer's
cost to reach the target over the contender's, so above 1 is a win. Compile time is left out.

Run: python benchmarks/convergence.py [problem ...] [--half both] [--plot docs/images/profile.png]
"""

from typing import NamedTuple

import curves
import jax
import options
import performance_profile
import race
import table
from problems import PROBLEMS

import rpropx

OURS = "accelerated_rprop"
PLOTTED = ["L-BFGS-B", "irprop_plus"]
CLASSIC = [*PLOTTED, "irprop_minus", "rprop_plus", "rprop_minus"]
CLASSIC += ["irprop_plus_full", "adpbp90a", "adpbp90b"]


class Outcome(NamedTuple):
    """The race on one problem. `evaluations` has every contender's cost to the target, by name."""

    size: int
    target: curves.Target
    evaluations: dict[str, int]
    seconds_ratio: float | None

    def ratio(self, contender):
        return self.target.evaluations / self.evaluations[contender]


def run_of(contender, problem):
    if contender == "L-BFGS-B":
        return race.scipy_lbfgsb(problem)
    make = getattr(rpropx, contender)
    return race.one_evaluation_per_step(lambda _: make(bounds=problem.bounds), problem)


def measure(contest, others, *, timed):
    problem, target = contest.problem, contest.targets[race.BUDGET]
    runs = {name: run_of(name, problem) for name in [OURS, *others]}
    every_curve = contest.curves | {name: race.curve(run, problem) for name, run in runs.items()}
    evaluations = {name: race.evaluations_to(target.loss, c) for name, c in every_curve.items()}
    return Outcome(
        size=curves.size(contest.starts[0]),
        target=target,
        evaluations=evaluations,
        seconds_ratio=seconds_ratio(problem, runs[OURS], evaluations) if timed else None,
    )


def seconds_ratio(problem, our_run, evaluations):
    """The seconds of the fastest peer that reaches the target, over ours."""
    peers = race.peers(problem)
    finishers = {name: run for name, run in peers.items() if evaluations[name] <= race.BUDGET}
    seconds = race.seconds_to(evaluations, finishers | {OURS: our_run}, problem)
    return min(seconds[name] for name in finishers) / seconds[OURS]


def race_and_print(names, others, *, cache, timed):
    """Print a row for each problem as soon as it is done, and return the outcomes."""
    units = ["Evaluations", "Seconds"] if timed else ["Evaluations"]
    titles = [f"{unit}, peer's over ours" for unit in units]
    print(table.header("Problem", "Parameters", "Best peer: its evaluations", *titles))
    outcomes, rows = [], []
    for name in names:
        outcome = measure(race.contest(name, cache), others, timed=timed)
        ratios = [outcome.ratio(OURS), outcome.seconds_ratio] if timed else [outcome.ratio(OURS)]
        label = f"{name} (missed)" if outcome.evaluations[OURS] > race.BUDGET else name
        peer = f"{outcome.target.peer}: {outcome.target.evaluations}"
        print(table.row(label, outcome.size, peer, *ratios), flush=True)
        outcomes.append(outcome)
        rows.append(ratios)
        jax.clear_caches()
    print(table.row("**geometric mean**", "", "", *table.geometric_mean(rows)))
    print(table.row("**worst**", "", "", *map(min, zip(*rows))), end="\n\n")
    return outcomes


def print_summary(outcomes, contenders):
    mean = "Evaluations, best peer's over its (geometric mean)"
    print(table.header("Contender", f"Targets reached, of {len(outcomes)}", mean))
    for name in contenders:
        reached = sum(outcome.evaluations[name] <= race.BUDGET for outcome in outcomes)
        ratios = [outcome.ratio(name) for outcome in outcomes]
        print(table.row(name, reached, table.geometric_mean(ratios)))
    print()


def print_targets(names, cache):
    print(table.header("Problem", "Target loss", "Best peer", "Its evaluations"))
    for name in names:
        target = race.contest(name, cache).targets[race.BUDGET]
        print(table.row(name, f"{target.loss:.4g}", target.peer, target.evaluations), flush=True)
        jax.clear_caches()
    print()


def main():
    parser = options.parser(__doc__)
    options.add_choice_of_problems(parser)
    parser.add_argument("--no-seconds", action="store_true", help="count only evaluations")
    parser.add_argument("--classic", action="store_true", help="add the classic rules and L-BFGS-B")
    parser.add_argument("--plot", help="where to save the profile of the problems set aside")
    arguments = parser.parse_args()
    halves = options.chosen_problems(parser, arguments, PROBLEMS)
    if arguments.plot and (arguments.peers_only or options.SET_ASIDE not in halves):
        parser.error("--plot needs the race on the problems set aside: see --half.")
    print(table.machine(), "\n")
    for half, names in halves.items():
        print(f"### The {half} problems\n")
        if arguments.peers_only:
            print_targets(names, arguments.cache)
            continue
        plotted = arguments.plot and half == options.SET_ASIDE
        others = CLASSIC if arguments.classic else PLOTTED if plotted else []
        outcomes = race_and_print(
            names, others, cache=arguments.cache, timed=not arguments.no_seconds
        )
        if arguments.classic:
            print_summary(outcomes, [OURS, *CLASSIC])
        if plotted:
            performance_profile.save([outcome.evaluations for outcome in outcomes], arguments.plot)


if __name__ == "__main__":
    main()
