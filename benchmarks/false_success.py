"""How often `success` is false on NIST and CUTEst, for `minimize` and for SciPy's own solvers.

Every solver has its default settings, in float64. The judge is SciPy's BFGS, or L-BFGS-B if there
are bounds, without tolerances. It starts at the answer and at three points close by. An answer is
no minimum if the judge goes clearly lower.

Run: python benchmarks/false_success.py --nist FOLDER --cutest
"""

import argparse
import collections
import sys
import warnings

import jax
import numpy as np
import scipy.optimize
import table
from problems import cutest, nist

import rpropx

NUDGES, NUDGE = 3, 1e-6  # The nearby starts differ from the answer by this share of each entry.
JUDGE_STEPS = 1000
# Clearly lower is by this share of the loss, and by this share of the first loss or of 1.
SHARE_OF_LOSS, SHARE_OF_START = 1e-6, 1e-16


def with_scipy(evaluate, start, bounds, method, **options):
    def objective(x):
        value, grad = evaluate(x)
        return float(value), np.asarray(grad)

    box = None if bounds is None else scipy.optimize.Bounds(*bounds)
    method = method if bounds is None else "L-BFGS-B"
    if method == "BFGS":
        options.pop("ftol", None)
    with warnings.catch_warnings(action="ignore"):
        return scipy.optimize.minimize(
            objective, start, jac=True, method=method, bounds=box, options=options
        )


def goes_lower(evaluate, x, bounds, first_loss):
    value, rng = float(evaluate(x)[0]), np.random.default_rng(0)
    margin = SHARE_OF_LOSS * abs(value) + SHARE_OF_START * min(abs(first_loss), 1)
    for nudge in [0] + [NUDGE] * NUDGES:
        start = x + nudge * np.where(x == 0, 1, x) * rng.standard_normal(x.shape)
        start = start if bounds is None else np.clip(start, *bounds)
        found = with_scipy(evaluate, start, bounds, "BFGS", gtol=0, ftol=0, maxiter=JUDGE_STEPS)
        if found.fun < value - margin:
            return True
    return False


def outcomes(loss, start, bounds, methods):
    """Each solver's `success` and whether the judge goes lower, and the result of `minimize`."""
    evaluate = jax.jit(jax.value_and_grad(loss))
    start, first_loss = np.asarray(start), float(evaluate(start)[0])
    ours = rpropx.minimize(loss, start, bounds=bounds)
    answers = {"`minimize`": (ours.success, ours.params)}
    for method in methods:
        theirs = with_scipy(evaluate, start, bounds, method)
        answers[f"SciPy's {method}"] = theirs.success, theirs.x
    judged = {
        name: (bool(success), goes_lower(evaluate, np.asarray(x), bounds, first_loss))
        for name, (success, x) in answers.items()
    }
    return judged, ours


def report(title, runs, methods):
    counts, shares = collections.defaultdict(collections.Counter), []
    for name, *problem in runs:
        judged, ours = outcomes(*problem, methods)
        for solver, outcome in judged.items():
            counts[solver][outcome] += 1
        success, is_beaten = judged["`minimize`"]
        if success:
            shares.append((int(ours.steps), int(ours.evaluations - ours.steps) - 1))
        print(name, file=sys.stderr, flush=True)
        if is_beaten or not success:
            print(f"{name}: {success=}, {is_beaten=}, loss {ours.value:.6g} after {ours.steps}")
            print(f"    {ours.message[:110]}", flush=True)
    print()
    print(table.header(title, "True `success`", "False `success`", "Minimum without `success`"))
    for solver, count in counts.items():
        print(table.row(solver, count[True, False], count[True, True], count[False, False]))
    if shares:
        steps, probes = np.median(shares, axis=0)
        print(f"\nA successful run takes a median of {steps:.0f} steps and {probes:.0f} probes.\n")


def nist_runs(folder):
    for name, data in nist.load(folder).items():
        for number, start in enumerate(data.starts, 1):
            yield f"{name} from start {number}", data.loss, start, None


def cutest_runs(names):
    for name in names:
        problem = cutest.load(name)
        yield name, problem.loss, problem.init(), problem.bounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nist", metavar="FOLDER", help="fit the .dat files in this folder")
    parser.add_argument("--cutest", nargs="*", choices=cutest.NAMES, metavar="NAME")
    parser.add_argument("--no-scipy", action="store_true", help="judge only `minimize`")
    arguments = parser.parse_args()
    methods = () if arguments.no_scipy else ("BFGS", "L-BFGS-B")
    # Nearly all the time would go into compiling, and nothing here is timed.
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_enable_x64", True)
    print(table.machine(), "\n")
    if arguments.nist is not None:
        report("NIST", nist_runs(arguments.nist), methods)
    if arguments.cutest is not None:
        report("CUTEst", cutest_runs(arguments.cutest or cutest.NAMES), methods)


if __name__ == "__main__":
    main()
