"""The Hessian at a minimum, on the free coordinates, and how far its inverse can be trusted.

A run ends a little way from the minimum, where a Hessian that is singular there only looks small.
So a curvature counts only if it stands out from rounding, and survives one more Newton step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.precision import matmul

_MOST_DENSE = 1024  # Up to so many parameters, the Hessian is written out as a matrix.
_COLUMNS_AT_ONCE = 16  # Each column takes the memory of one gradient.
_ROUNDING_IN_EPS = 16  # An eigenvalue is rounded by about so many times eps, times the largest.
_MOST_DRIFT = 0.1  # A curvature may change by this share over a Newton step.
# A parameter is identified if the doubtful directions would add at most this share to its variance.
_MOST_DOUBTFUL_VARIANCE = 0.01
# Along vectors of another length the same Hessian rounds differently, which then shows as drift.
_OTHER_LENGTH = 0.7
_SCALING_PROBES = 8
_MOST_ITERATIONS = 10_000


class Inverse(NamedTuple):
    """The inverse of a Hessian, within the directions that have a curvature.

    Attributes:
        matrix: It is 0 for coordinates that are not free, and NaN if the loss curves down.
        is_identified: For each coordinate, whether the other directions leave it alone.
    """

    matrix: Array
    is_identified: Array


class Hessian(NamedTuple):
    """The derivative of `gradient` at the vector `x`, in the rows and columns that are free."""

    gradient: Callable[[Array], Array]
    x: Array
    is_free: Array

    def times(self, vector: Array) -> Array:
        return self._on_free(change_of(self.gradient, [self.x], [self._on_free(vector)]))

    def solve(self, vector: Array) -> Array:
        """The inverse times `vector`, or NaN if the Hessian is singular. It has all derivatives."""
        solver = self._dense_solver() if self.x.size <= _MOST_DENSE else self._iterative_solver()
        return lax.custom_linear_solve(
            self.times, self._on_free(vector), lambda _, b: solver(b), symmetric=True
        )

    def inverse(self) -> Inverse:
        matrix = self._times_columns(jnp.eye(self.x.size, dtype=self.x.dtype))
        # With a diagonal of ones, the eigenvalues do not depend on the units of the parameters.
        scale = _inverse_root(jnp.abs(jnp.diagonal(matrix)))
        padding = jnp.diag(~self.is_free).astype(matrix.dtype)
        values, vectors = jnp.linalg.eigh(scale[:, None] * matrix * scale[None] + padding)
        directions = jnp.where(self.is_free[:, None], scale[:, None] * vectors, 0)
        rounding = _ROUNDING_IN_EPS * self._eps * jnp.maximum(values.max(), 1)

        def inverse_within(is_kept: Array) -> Array:
            weights = jnp.where(is_kept, 1 / jnp.maximum(jnp.abs(values), rounding), 0)
            return matmul(directions * weights[None], directions.T)

        nearer = self._after(matmul(inverse_within(values > rounding), self._slopes()))
        responses = nearer._times_columns(_OTHER_LENGTH * directions) / _OTHER_LENGTH
        again = matmul(directions.T, responses)
        drift = jnp.diagonal(again) - values
        is_real = (jnp.abs(values) > rounding) & (jnp.abs(drift) <= _MOST_DRIFT * jnp.abs(values))
        known = inverse_within(is_real)
        doubtful = _doubtful_variances(directions, again, is_real, least=rounding**2)
        is_minimum = ~(is_real & (values < 0)).any() & jnp.isfinite(values).all()
        is_identified = doubtful <= _MOST_DOUBTFUL_VARIANCE * jnp.diagonal(known)
        return Inverse(jnp.where(is_minimum, known, jnp.nan), is_identified & is_minimum)

    def _dense_solver(self) -> Callable[[Array], Array]:
        inverse = self.inverse()
        return functools.partial(
            matmul, jnp.where(inverse.is_identified.all(), inverse.matrix, jnp.nan)
        )

    def _iterative_solver(self) -> Callable[[Array], Array]:
        # A TPU cannot draw float64 numbers.
        shape = _SCALING_PROBES, self.x.size
        probes = jax.random.normal(jax.random.key(0), shape, jnp.float32).astype(self.x.dtype)
        responses = lax.stop_gradient(lax.map(self.times, probes))
        scale = _inverse_root(jnp.sqrt((responses**2).mean(axis=0)))

        def scaled(vector: Array) -> Array:
            return scale * self.times(scale * vector)

        def solver(b: Array) -> Array:
            # Conjugate gradients do not say whether they have converged, but the residual does.
            b, tolerance = scale * b, self._eps**0.75
            found, _ = jax.scipy.sparse.linalg.cg(
                scaled, b, tol=tolerance, maxiter=_MOST_ITERATIONS
            )
            residual = jnp.linalg.norm(scaled(found) - b)
            return jnp.where(
                residual <= self._eps**0.5 * jnp.linalg.norm(b), scale * found, jnp.nan
            )

        # A singular system has solutions for some right-hand sides. For a random one it has none,
        # or one that follows its softest direction.
        targets = lax.stop_gradient(jnp.stack([self._on_free(probes[0] / scale), self._slopes()]))
        softest, newton_step = jnp.unstack(lax.stop_gradient(lax.map(solver, targets)))
        curvature = (softest * self.times(softest)).sum()
        drift = (softest * self._after(newton_step).times(softest)).sum() - curvature
        rounding = _ROUNDING_IN_EPS * self._eps * ((softest / scale) ** 2).sum()
        is_regular = (curvature >= rounding) & (jnp.abs(drift) <= _MOST_DRIFT * curvature)
        return lambda b: jnp.where(is_regular, solver(b), jnp.nan)

    @property
    def _eps(self) -> float:
        return float(jnp.finfo(self.x.dtype).eps)

    def _on_free(self, vector: Array) -> Array:
        return jnp.where(self.is_free, vector, 0)

    def _slopes(self) -> Array:
        return self._on_free(self.gradient(self.x))

    def _after(self, newton_step: Array) -> Self:
        return self._replace(x=lax.stop_gradient(self.x - newton_step))

    def _times_columns(self, columns: Array) -> Array:
        rows = lax.map(self.times, columns.T, batch_size=min(self.x.size, _COLUMNS_AT_ONCE))
        return lax.stop_gradient(rows.T)


def _doubtful_variances(
    directions: Array, hessian: Array, is_real: Array, *, least: Array
) -> Array:
    """What the directions that are not real would add to the variance of each coordinate.

    A curvature far below the rounding of the largest can still add much. A probe along its own
    direction measures it with about twice the digits.

    Args:
        directions: The eigenvectors, as columns.
        hessian: The Hessian in their basis, where each column was probed along its direction.
        least: The smallest curvature that such a probe can tell from 0.
    """
    # First each doubtful direction is made conjugate to the real ones.
    coupling = jnp.where(is_real[:, None] & ~is_real[None], hessian, 0)
    shares = coupling / jnp.where(is_real, jnp.diagonal(hessian), 1)[:, None]
    floors = jnp.where(is_real[None], 0, directions - matmul(directions, shares))
    on_floors = jnp.where(is_real[:, None] | is_real[None], 0, hessian)
    values, vectors = jnp.linalg.eigh(on_floors - matmul(shares.T, coupling))
    return (matmul(floors, vectors) ** 2 / jnp.maximum(jnp.abs(values), least)[None]).sum(axis=1)


def change_of(gradient: Callable[..., Any], inputs: list[Any], directions: list[Any]) -> Any:
    """The derivative along `directions` of a function that is itself a derivative of the loss."""
    try:
        _, change = jax.jvp(gradient, inputs, directions)
    except TypeError as error:
        if "custom_vjp" not in str(error):
            raise
        raise TypeError(
            "Error bars and the derivatives of a minimum need second derivatives of `fun`, and a "
            "`custom_vjp` inside it has none. In Diffrax, pass `adjoint=diffrax.DirectAdjoint()` "
            "to `diffeqsolve`. Elsewhere, use a `custom_jvp`."
        ) from error
    return change


def _inverse_root(sizes: Array) -> Array:
    return lax.rsqrt(jnp.where(sizes > 0, sizes, 1))
