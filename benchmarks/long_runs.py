"""Train small networks and PINNs with `accelerated_rprop`, at its defaults, and with strong peers.

The peers are dense BFGS, self-scaled Broyden, L-BFGS with 50 pairs, SOAP and Muon. For each budget,
SOAP and Muon get the rate and the schedule that do best from the first start: see peers/rates.py.

The target is the lowest loss that a peer reaches within the budget, as a median of three starts.
The figure is that peer's evaluations over ours, so above 1 is a win. Ours may use twice the budget,
and a miss is charged four times the budget.

Run: python benchmarks/long_runs.py [problem ...] [--half both] [--cache DIR]
"""

import functools

import curves
import jax
import numpy as np
import optax
import options
import runs
import table
from cache import cached
from peers import dense, rates, scipy_solvers
from peers.soap import soap
from problems import LONG_RUNS

import rpropx

BUDGETS = 200, 2000
ALLOWED_BUDGETS, BUDGETS_FOR_A_MISS = 2, 4
DTYPES = "float32", "float64"

SOLVERS = {
    "BFGS": dense.bfgs,
    "Broyden": dense.self_scaled_broyden,
    "L-BFGS": functools.partial(scipy_solvers.lbfgsb, memory=50),
}
# Muon leaves vectors to Adam. `consistent_rms` makes their steps alike, so one rate suits both.
OPTIMIZERS = {"SOAP": soap, "Muon": functools.partial(optax.contrib.muon, consistent_rms=0.2)}
PEERS = [*SOLVERS, *OPTIMIZERS]


def contest(name, cache=None):
    """The `curves.Contest` on a problem, with a target for each budget.

    It has JAX's current precision. For float64, call it and use it under `jax.enable_x64(True)`.
    """
    problem = LONG_RUNS[name].make()
    starts = curves.starts(problem)
    folder = f"{options.half_of(LONG_RUNS[name])}/long_runs/{runs.precision()}/{name}"
    on_host = runs.on_host(problem, starts[0])
    peer_curves = {}
    for peer in SOLVERS:
        compute = functools.partial(solver_curves, peer, on_host, starts)
        peer_curves |= cached(cache, f"{folder}/{peer}", compute)
    for peer in OPTIMIZERS:
        compute = functools.partial(tuned_curves, peer, problem, starts)
        peer_curves |= cached(cache, f"{folder}/{peer}", compute)
    targets = {budget: target_within(budget, peer_curves) for budget in BUDGETS}
    return curves.Contest(problem, starts, targets, peer_curves)


def solver_curves(peer, on_host, starts):
    run = functools.partial(on_host, solver=SOLVERS[peer])
    return {peer: curves.median_curve(run, starts, max(BUDGETS))}


def tuned_curves(peer, problem, starts):
    """A curve for each budget, named after the setting that suits that budget."""
    run = runs.one_evaluation_per_step(
        lambda setting: OPTIMIZERS[peer](setting.schedule), problem, max(BUDGETS)
    )

    @functools.cache
    def curve(setting, seed):
        return curves.best_so_far(run(starts[seed], setting.budget, setting), setting.budget)

    def median(setting):
        return np.median([curve(setting, seed) for seed in range(len(starts))], axis=0)

    settings = rates.best_settings(lambda setting: curve(setting, 0)[-1], BUDGETS)
    return {f"{peer} {setting}": median(setting) for setting in settings}


def within(budget, peer_curves):
    """The curves that are at least as long as the budget, cut off there."""
    return {peer: curve[:budget] for peer, curve in peer_curves.items() if len(curve) >= budget}


def target_within(budget, peer_curves):
    peer_curves = within(budget, peer_curves)
    lowest = min(curve[-1] for curve in peer_curves.values())
    return curves.target_at(lowest, peer_curves, miss=BUDGETS_FOR_A_MISS * budget)


def our_curve(contest, optimizer):
    length = ALLOWED_BUDGETS * max(BUDGETS)
    run = runs.one_evaluation_per_step(lambda _: optimizer, contest.problem, length)
    return curves.median_curve(run, contest.starts, length)


def our_evaluations(contest, curve, budget):
    allowed = curve[: ALLOWED_BUDGETS * budget]
    miss = BUDGETS_FOR_A_MISS * budget
    return curves.evaluations_to(contest.targets[budget].loss, allowed, miss=miss)


def print_evaluations(contests, ours, budget):
    titles = "Parameters", "Best peer", "Its evaluations", "Our evaluations", "Its over ours"
    print(table.header("Problem", *titles))
    ratios = []
    for name, contest in contests.items():
        target, used = contest.targets[budget], our_evaluations(contest, ours[name], budget)
        ratios.append(target.evaluations / used)
        shown = used if used <= ALLOWED_BUDGETS * budget else "missed"
        size = curves.size(contest.starts[0])
        print(table.row(name, size, target.peer, target.evaluations, shown, ratios[-1]))
    print(table.row("**geometric mean**", "", "", "", "", table.geometric_mean(ratios)))
    print(table.row("**worst**", "", "", "", "", min(ratios)), end="\n\n")


def print_losses(contests, ours, budget):
    contenders = ["Ours", *PEERS] if ours else PEERS
    print(table.header(f"Loss after {budget:,} evaluations", *contenders))
    for name, contest in contests.items():
        named = within(budget, contest.curves | ({"Ours": ours[name]} if ours else {}))
        losses = [
            min(curve[-1] for label, curve in named.items() if label.startswith(contender))
            for contender in contenders
        ]
        print(table.row(name, *(f"{loss:.1e}" for loss in losses)))
    print(flush=True)


def main():
    parser = options.parser(__doc__)
    options.add_choice_of_problems(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="the default is both")
    arguments = parser.parse_args()
    halves = options.chosen_problems(parser, arguments, LONG_RUNS)
    print(table.machine(), "\n")
    for half, names in halves.items():
        for dtype in [arguments.dtype] if arguments.dtype else DTYPES:
            contests, ours = {}, {}
            for name in names:
                with jax.enable_x64(dtype == "float64"):
                    contests[name] = contest(name, arguments.cache)
                    if not arguments.peers_only:
                        ours[name] = our_curve(contests[name], rpropx.accelerated_rprop())
                jax.clear_caches()
            for budget in BUDGETS:
                print(f"### The {half} problems, {dtype}, a budget of {budget:,} evaluations\n")
                if ours:
                    print_evaluations(contests, ours, budget)
                print_losses(contests, ours, budget)


if __name__ == "__main__":
    main()
