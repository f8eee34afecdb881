"""Race `accelerated_rprop`, at its defaults, against the best peer on each problem.

The peers are six Adams, `optax.lbfgs` and `optax.rprop`: see race.py. A figure is the best peer's
cost to reach the target over the contender's, so above 1 is a win. Compile time is left out.
Run: python benchmarks/convergence.py [problem ...] [--plot docs/images/profile.png]
"""

import argparse
import functools

import jax
import numpy as np
import race
import table
from problems import PROBLEMS

import rpropx

OURS = ["accelerated_rprop", "irprop_plus", "irprop_minus", "rprop_plus", "rprop_minus"]
OURS += ["irprop_plus_full", "adpbp90a", "adpbp90b"]


def ours(name, problem):
    run = race.one_evaluation_per_step(
        lambda _: getattr(rpropx, name)(bounds=problem.bounds), problem
    )
    return functools.partial(run, setting=None)


def measure(problem):
    """Every contender's evaluations to the target, the best peer, and the ratio of seconds."""
    peers = race.peers(problem)
    runs = peers | {name: ours(name, problem) for name in OURS}
    runs["L-BFGS-B"] = race.scipy_lbfgsb(problem)
    curves = {name: race.curve(run, problem) for name, run in runs.items()}
    target = race.target_of(curves[name] for name in peers)
    evaluations = {name: race.evaluations_to(target, curve) for name, curve in curves.items()}
    finishers = [name for name in peers if evaluations[name] <= race.BUDGET]
    seconds = race.seconds_to(evaluations, {n: runs[n] for n in [*finishers, OURS[0]]}, problem)
    best = min(finishers, key=evaluations.get)
    return evaluations, best, min(seconds[name] for name in finishers) / seconds[OURS[0]]


def plot_profile(results, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(7, 3.8), layout="constrained")
    columns = {
        "accelerated_rprop": [r["accelerated_rprop"] for r in results],
        "Adam, best of six rates": [min(v for n, v in r.items() if "adam" in n) for r in results],
        "optax.lbfgs (L-BFGS-B if bounded)": [r["lbfgs"] for r in results],
        "SciPy L-BFGS-B": [r["L-BFGS-B"] for r in results],
        "irprop_plus": [r["irprop_plus"] for r in results],
        "optax.rprop": [r["optax.rprop"] for r in results],
    }
    costs = np.array(list(columns.values()), float)
    factors = np.geomspace(1, 32, 400)
    for name, cost in zip(columns, np.where(costs > race.BUDGET, np.inf, costs / costs.min(0))):
        share = (cost[:, None] <= factors).mean(0)
        ax.plot(factors, share, label=name, linewidth=2.5 if name == OURS[0] else 1.3)
    ax.set(xscale="log", xlim=(1, 32), ylim=(0, 1.02), ylabel="share of problems solved")
    ax.set_xticks(2 ** np.arange(6), [f"{2**i}×" for i in range(6)])
    ax.minorticks_off()
    ax.set_xlabel("evaluations allowed, as a multiple of the fewest that any contender needed")
    ax.set_title(f"Performance profile on {len(results)} problems set aside before tuning")
    figure.legend(loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--plot", help="where to save the profile of the problems set aside")
    options = parser.parse_args()
    print(table.machine(), "\n")
    others = ["L-BFGS-B", *OURS[1:]]
    for held_out, title in ((True, "Set aside"), (False, "Tuning")):
        rows, results = [], []
        for name in [name for name in options.problems if PROBLEMS[name].held_out == held_out]:
            if not rows:
                print(table.header(title, "size", "best peer", "evaluations", "seconds", *others))
            problem = PROBLEMS[name].make()
            evaluations, best, seconds = measure(problem)
            ratios = [evaluations[best] / evaluations[n] for n in [OURS[0], *others]]
            rows.append([ratios[0], seconds, *ratios[1:]])
            results.append(evaluations)
            size = sum(x.size for x in jax.tree.leaves(race.starts(problem)[0]))
            name += " (missed)" if evaluations[OURS[0]] > race.BUDGET else ""
            print(table.row(name, size, f"{best}: {evaluations[best]}", *rows[-1]), flush=True)
            jax.clear_caches()
        if rows:
            print(table.row("**geometric mean**", "", "", *table.geometric_mean(rows)), "\n")
        if results and held_out and options.plot:
            plot_profile(results, options.plot)


if __name__ == "__main__":
    main()
