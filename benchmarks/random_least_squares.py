"""Random linear least-squares problems, and how far a point is above the minimum of one.

The tests of `success` use them too.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize

# A `success` is false if the loss exceeds its minimum by so many times its rounding error.
CLEARLY_ABOVE = 100


class Case(NamedTuple):
    matrix: np.ndarray
    target: np.ndarray
    offset: float
    x0: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    max_steps: int


def loss(x, matrix, target, offset):
    return (((matrix * x).sum(axis=1) - target) ** 2).sum() / 2 + offset


def quadratic(rng, rows, size):
    """A rotated and shifted bowl, whose Hessian has a condition number of up to 1e12."""
    left = np.linalg.qr(rng.standard_normal((rows, size)))[0]
    right = np.linalg.qr(rng.standard_normal((size, size)))[0]
    spread = rng.permutation(np.append([0, 1], rng.uniform(size=size - 2)))
    matrix = left * 10 ** (rng.uniform(0, 6) * spread + rng.uniform(-3, 1)) @ right
    centre = rng.standard_normal(size) * 10 ** rng.uniform(-1, 2)
    return matrix, matrix @ centre, centre


def regression(rng, rows, size):
    """Noisy data on an intercept and uncentred columns, each in its own units."""
    means = 10 ** rng.uniform(0, 3.5, size) * (rng.uniform(size=size) < 0.6)
    units = 10 ** rng.uniform(-2, 2, size)
    matrix = (means + rng.standard_normal((rows, size))) * units
    matrix[:, 0] = 1
    weights = rng.standard_normal(size) / units
    return matrix, matrix @ weights + rng.standard_normal(rows) * 10 ** rng.uniform(-2, 1), weights


def draw(rng, size, dtype, share_with_bounds):
    matrix, target, centre = rng.choice([quadratic, regression])(rng, 2 * size + 4, size)
    is_bounded = (rng.uniform() < share_with_bounds) & (rng.uniform(size=(2, size)) < 0.6)
    lower = centre + np.abs(centre) * rng.uniform(-1.5, 0.5, size)
    upper = lower + np.abs(centre) * rng.uniform(0.2, 3, size)
    lower, upper = np.where(is_bounded, [lower, upper], [[-np.inf], [np.inf]])
    offset = rng.choice([0, 0, 10 ** rng.uniform(-3, 3)])
    x0 = rng.choice([0, 1]) * rng.standard_normal(size)
    arrays = (np.asarray(a, dtype) for a in (matrix, target, offset, x0, lower, upper))
    return Case(*arrays, max_steps=np.int32(10 ** rng.uniform(0.5, 3.5)))


def excess_over_rounding(case, x):
    """How far the loss at `x` is above its minimum, in units of its rounding error there."""
    eps = np.finfo(x.dtype).eps
    matrix, target, x = (np.asarray(a, np.longdouble) for a in (case.matrix, case.target, x))
    residuals, norms = matrix @ x - target, np.linalg.norm(matrix, axis=0)
    # Solving for the correction to `x` keeps the reference more precise than `x` itself.
    size = np.linalg.norm(residuals) or 1
    box = [np.float64((side - x) * norms / size) for side in (case.lower, case.upper)]
    scaled = np.float64(matrix / norms), np.float64(-residuals / size)
    step = scipy.optimize.lsq_linear(*scaled, box, "bvls", tol=1e-15).x * size / norms
    change = matrix @ step
    errors = eps * (np.abs(matrix) @ np.abs(x) + np.abs(target))
    rounding = eps * (residuals @ residuals / 2 + case.offset)
    rounding += np.linalg.norm(residuals * errors) + errors @ errors
    return float(-(residuals @ change + change @ change / 2) / rounding)
