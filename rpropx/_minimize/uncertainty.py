"""Error bars of a maximum-likelihood fit, from the Hessian at its minimum."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from rpropx._core.leaves import PyTree, is_trainable
from rpropx._core.precision import widen
from rpropx._minimize.call import Call, check_args
from rpropx._minimize.hessian import Hessian
from rpropx._minimize.hosts import ties_of
from rpropx._minimize.programs import program_for
from rpropx._minimize.result import Result
from rpropx._minimize.variables import as_arrays, variables_of

_MOST_NAMES = 10  # A message names so many parameters.
# A log-likelihood changes by a half over one standard error. If a Newton step promises more than
# that and the rounding of the loss, the fit was of another loss or of other data.
_MOST_FALL, _ROUNDING_IN_EPS = 0.5, 64


class Uncertainty(NamedTuple):
    """The outcome of `uncertainty`, as a pytree.

    Attributes:
        standard_errors: Shaped like the parameters. They are 0 where a parameter is frozen, NaN
            where it is on a bound, and inf where the data do not identify it.
        on_bound: Likewise shaped: whether a parameter is on a bound. The errors of the others are
            then those for a model in which it is fixed there.
        unidentified: Likewise shaped: whether the loss has no curvature along some direction that
            changes the parameter.
        is_valid: Whether the fit ended at a minimum. If not, all errors are NaN.
        trained_covariance: `covariance` without the leaves that are frozen as a whole, and so small
            even if those are large.
        trained_places: The row of `covariance` for each row of `trained_covariance`.
    """

    standard_errors: PyTree
    on_bound: PyTree
    unidentified: PyTree
    is_valid: Array
    trained_covariance: Array
    trained_places: Array

    @property
    def covariance(self) -> Array:
        """A matrix in the order of `ravel_pytree(standard_errors)`, whose squares it has."""
        if np.ndim(self.is_valid):  # fits stacked by `vmap`
            return jax.vmap(lambda fit: fit.covariance)(self)
        size, places = optax.tree.size(self.standard_errors), self.trained_places
        zeros = jnp.zeros((size, size), self.trained_covariance.dtype)
        return zeros.at[places[:, None], places[None]].set(self.trained_covariance)

    @property
    def message(self) -> str:
        """Which parameters have no ordinary standard error, and why. A batch is taken together."""
        sentences = []
        if not np.all(self.is_valid):
            sentences.append(
                "The fit has not ended at a minimum of this loss, so its errors are NaN."
            )
        if names := self._names(self.on_bound):
            sentences.append(f"On a bound, where a standard error has no meaning: {names}.")
        if names := self._names(self.unidentified):
            sentences.append(f"Not identified by the data, at this precision: {names}.")
            if self.trained_covariance.dtype != np.float64:
                sentences.append("If they should be, centre the data or try float64.")
        return " ".join(sentences) or "Every free parameter is identified, and none is on a bound."

    def _names(self, flags: PyTree) -> str:
        batch_axes = tuple(range(np.ndim(self.is_valid)))
        names = [
            f"params{jax.tree_util.keystr(path)}{index.tolist() or ''}"
            for path, leaf in jax.tree.leaves_with_path(flags)
            for index in np.argwhere(np.any(np.asarray(leaf), axis=batch_axes))
        ]
        rest = len(names) - _MOST_NAMES
        return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def uncertainty(fun: Callable[..., Any], result: Result, args: tuple = ()) -> Uncertainty:
    """The standard errors and the covariance of a fit: the inverse Hessian on its free parameters.

    Args:
        fun: The negative log-likelihood, summed over the data and not averaged. For least squares
            that is half the sum of the squared residuals, each divided by its standard deviation.
            Any auxiliary output is ignored.
        result: What `minimize` returned for `fun`, or for a multiple of it.
        args: Further arguments of `fun`.

    Examples:
        >>> import jax.numpy as jnp, rpropx
        >>> def nll(mean, data):
        ...     return ((data - mean) ** 2).sum() / 2
        >>> data = jnp.array([1.0, 2.0, 4.0, 5.0])
        >>> result = rpropx.minimize(nll, 0.0, args=(data,), optimizer=rpropx.irprop_plus())
        >>> print(rpropx.uncertainty(nll, result, args=(data,)).standard_errors)
        0.5
    """
    if not isinstance(result, Result):
        raise TypeError(f"`result` must be what `minimize` returned, but got {result!r}.")
    if np.ndim(result.success) > 0:
        raise ValueError("`result` is a batch of runs. Call `uncertainty` inside the `vmap`.")
    if any(map(jnp.iscomplexobj, jax.tree.leaves(result.grad))):
        raise TypeError("`uncertainty` needs real parameters. Fit real and imaginary parts apart.")
    x = as_arrays(result.params)
    is_frozen = jax.tree.map(lambda _, grad: grad is None, x, result.grad)
    variables = variables_of(x, ties=ties_of(result.params), frozen=is_frozen, packs=())
    call = Call(fun=fun, args=check_args(args), has_aux=None, variables=variables)
    on_bound, frozen = (
        None if flags is None else variables.pack(flags)
        for flags in (result.on_bound, result.frozen)
    )
    with program_for(call) as program:
        found = program.apply(_of_trained, variables.pack(x), on_bound, frozen, result.success)

    def everywhere(trained: PyTree, dtype: Any = None) -> PyTree:
        """`trained`, with zeros for the other arrays of numbers."""
        zeros = tuple(
            jnp.zeros_like(leaf, dtype) if hasattr(leaf, "dtype") and is_trainable(leaf) else None
            for leaf in variables.fixed
        )
        return dataclasses.replace(variables, fixed=zeros, ties=()).unpack(trained)

    errors = everywhere(found.standard_errors)
    leaves = variables.structure.flatten_up_to(errors)
    is_trained = [
        np.full(np.size(leaf), fixed is None)
        for fixed, leaf in zip(variables.fixed, leaves)
        if leaf is not None
    ]
    return found._replace(
        standard_errors=errors,
        on_bound=everywhere(found.on_bound, bool),
        unidentified=everywhere(found.unidentified, bool),
        trained_places=jnp.asarray(np.flatnonzero(np.concatenate(is_trained))),
    )


def _of_trained(
    value_and_grad: Callable[[PyTree], Any],
    params: PyTree,
    on_bound: PyTree,
    frozen: PyTree,
    success: Array,
) -> Uncertainty:
    """The `Uncertainty` of the leaves that the run has trained."""
    x, unravel = ravel_pytree(params)
    x, dtype = widen(x), x.dtype
    on_bound, frozen = (
        jnp.zeros_like(x, bool) if flags is None else ravel_pytree(flags)[0]
        for flags in (on_bound, frozen)
    )
    frozen |= jnp.isinf(x)
    is_free = ~on_bound & ~frozen

    def gradient(x: Array) -> Array:
        _, grad = value_and_grad(unravel(x.astype(dtype)))
        return widen(ravel_pytree(grad)[0])

    inverse = Hessian(gradient, x, is_free).inverse()
    (value, _), _ = value_and_grad(params)
    slopes = jnp.where(is_free, gradient(x), 0)
    fall = (slopes[:, None] * inverse.matrix * slopes[None]).sum() / 2
    is_valid = success & (fall <= _MOST_FALL + _ROUNDING_IN_EPS * jnp.finfo(dtype).eps * abs(value))

    unidentified = is_valid & is_free & ~inverse.is_identified
    is_known = is_valid & is_free & inverse.is_identified
    covariance = jnp.where(is_known[:, None] & is_known[None], inverse.matrix, jnp.nan)
    covariance = jnp.where(jnp.diag(unidentified), jnp.inf, covariance)
    covariance = jnp.where(frozen[:, None] | frozen[None], 0, covariance)

    def as_flags(flags: Array) -> PyTree:
        return jax.tree.map(lambda leaf: leaf != 0, unravel(flags.astype(dtype)))

    return Uncertainty(
        standard_errors=unravel(jnp.sqrt(jnp.diagonal(covariance)).astype(dtype)),
        on_bound=as_flags(on_bound),
        unidentified=as_flags(unidentified),
        is_valid=is_valid,
        trained_covariance=covariance,
        trained_places=jnp.arange(x.size),
    )
