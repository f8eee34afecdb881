"""SciPy's own solvers, in the form that `runs.trace` takes.

Their tolerances are 0, so that they stop only when they can make no more progress.
"""

import warnings

import scipy.optimize

# The caller's budget ends a run, so SciPy's own limits are put out of reach.
UNLIMITED = 10**9


def bfgs(objective, start):
    _minimize(objective, start, "BFGS", None, gtol=0, maxiter=UNLIMITED)


def lbfgsb(objective, start, *, bounds=None, memory=10):
    limits = dict(ftol=0, gtol=0, maxfun=UNLIMITED, maxiter=UNLIMITED)
    _minimize(objective, start, "L-BFGS-B", bounds, maxcor=memory, **limits)


def _minimize(objective, start, method, bounds, **options):
    # Without tolerances, a failed line search is the usual end of a run, and needs no warning.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        scipy.optimize.minimize(
            objective, start, jac=True, method=method, bounds=bounds, options=options
        )
