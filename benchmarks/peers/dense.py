"""Dense quasi-Newton methods with SciPy's line search, in the form that `runs.trace` takes.

Both update an inverse Hessian H by a member of the self-scaled Broyden family. For a step s that
changes the gradient by y, and with w = s / s·y − Hy / y·Hy:

    H ← (H − Hy Hyᵀ / y·Hy + φ (y·Hy) w wᵀ) / τ + s sᵀ / s·y
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

# This is the search of SciPy's BFGS. The public `line_search` is only the fallback within it.
from scipy.optimize._optimize import _line_search_wolfe12, _LineSearchError

# Quantities that are positive in exact arithmetic are kept above this.
TINY = 1e-12


class Member(NamedTuple):
    phi: float
    tau: float


def bfgs(objective, start):
    """SciPy's BFGS, with an update that costs n² where SciPy's matrix products cost n³."""
    _descend(objective, start, lambda b, h, size: Member(phi=1.0, tau=1.0))


def self_scaled_broyden(objective, start):
    """The method of Al-Baali (1998), which Urbán, Stefanou and Pons (2025) apply to PINNs."""
    _descend(objective, start, _self_scaled_member)


def _self_scaled_member(b, h, size):
    """Choose φ and τ from b = s·H⁻¹s / s·y and h = y·Hy / s·y. The letters are the papers'."""
    a = max(b * h - 1, TINY)
    rho_minus = np.clip(h * (1 - np.sqrt(a / (1 + a))), TINY, 1)
    rho_plus = min(1, 1 / b)
    theta = np.clip((1 - b) / b, (rho_minus - 1) / a, 1 / rho_minus)
    sigma = max(1 + a * theta, TINY)
    root = sigma ** (1 / (1 - size))
    tau = min(rho_plus * root, sigma) if theta <= 0 else rho_plus * min(root, 1 / theta)
    return Member(phi=(1 - theta) / sigma, tau=tau)


def _descend(objective, x, choose_member):
    """Where SciPy gives up on a failed line search, this starts again from the identity."""
    value, grad = objective(x)
    while True:
        value_at_restart = value
        x, value, grad = _descend_from_identity(objective, x, value, grad, choose_member)
        if not value < value_at_restart:
            return


def _descend_from_identity(objective, x, value, grad, choose_member):
    # BLAS reads and writes only the upper triangle, and works in place on Fortran's order.
    inverse = np.eye(len(x), order="F")
    # The search guesses its first trial from the last decrease. This one gives a step of about 1.
    previous_value = value + np.linalg.norm(grad) / 2
    while True:
        direction = -blas.dsymv(1.0, inverse, grad)
        if not grad @ direction < 0:
            return x, value, grad
        length = _search(objective, x, direction, grad, value, previous_value)
        if length is None:
            return x, value, grad
        s = length * direction
        new_value, new_grad = objective(x + s)
        y = new_grad - grad
        inverse = _updated(inverse, s, y, -length * (grad @ s), choose_member)
        x, value, grad, previous_value = x + s, new_value, new_grad, value


def _search(objective, x, direction, grad, value, previous_value):
    """A step length that meets the strong Wolfe conditions, or `None`."""

    def loss(x):
        value, _ = objective(x)
        return value

    def gradient(x):
        _, grad = objective(x)
        return grad

    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            length, *_ = _line_search_wolfe12(
                loss, gradient, x, direction, grad, value, previous_value, amin=1e-100, amax=1e100
            )
    except _LineSearchError:
        return None
    return length


def _updated(inverse, s, y, model_curvature, choose_member):
    """The update at the top of this file. `model_curvature` is s·H⁻¹s."""
    hy = blas.dsymv(1.0, inverse, y)
    sy, yhy = s @ y, y @ hy
    if not (sy > 0 and yhy > 0):
        return inverse
    phi, tau = choose_member(b=model_curvature / sy, h=yhy / sy, size=len(s))
    vectors = np.stack([hy, s / sy - hy / yhy, s], axis=1)
    weights = np.array([-1 / (tau * yhy), phi * yhy / tau, 1 / sy])
    return blas.dsyr2k(0.5, vectors * weights, vectors, beta=1 / tau, c=inverse, overwrite_c=True)
