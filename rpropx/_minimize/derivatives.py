"""The derivative of a minimum, by the implicit function theorem.

The steps that led there carry none, so nothing is differentiated through the loop. Instead, a
coordinate that a face holds moves with that face, and the others move so that their gradient stays
0: `Hessian @ move = -(the change of the gradient with all else held still)`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from rpropx._core.leaves import PyTree
from rpropx._minimize.check.vector import as_params, as_vector, faces_of, gradient_of
from rpropx._minimize.hessian import Hessian, change_of
from rpropx._minimize.objective import Objective, Point, parts_of


class _Inputs(NamedTuple):
    """All that a minimum depends on: what its loss closes over, and the box as vectors."""

    closed_over: list[Any]
    lower: Array
    upper: Array


class Outcome(NamedTuple):
    """Whether a point is a minimum, and which of its coordinates are on each face."""

    success: Array
    at_lower: Array
    at_upper: Array


def as_constant(compute: Callable[[], PyTree]) -> PyTree:
    """`compute()`, which no derivative enters, even through a value that it closes over."""
    opened, closed_over = _with_explicit_closure(compute)
    return opened(lax.stop_gradient(closed_over))


def as_minimum(objective: Objective, point: Point, known: Outcome) -> Point:
    """`point`, with the derivatives of a minimum. Without `success` they are NaN."""
    evaluate, closed_over = _with_explicit_closure(objective.value_and_grad, point.params)
    inputs = _Inputs(closed_over, *faces_of(objective, point))
    return _minimum(evaluate, point, known, inputs)


def _with_explicit_closure(function: Callable[..., Any], *args: Any) -> tuple[Any, list[Any]]:
    """`function` with all that it closes over as a first argument, and that argument.

    `jax.closure_convert` leaves traced integers behind, which escape their trace in `grad(jit(f))`.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shapes)

    def opened(closed_over: list[Any], *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(jaxpr, closed_over, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, outputs)

    return opened, list(traced.consts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimum(evaluate: Any, point: Point, known: Outcome, inputs: _Inputs) -> Point:
    return point


def _minimum_jvp(evaluate: Any, primals: Any, tangents: Any) -> tuple[Point, Point]:
    (_, known, inputs), (_, _, changes) = primals, tangents
    # Through this call, higher derivatives follow the minimum too.
    point = _minimum(evaluate, *primals)
    x, grad = as_vector(parts_of(point.params), point), gradient_of(point.grad, point)

    def response(move: Array | None) -> Any:
        """The change of `((value, aux), grad)`. Constants get no zero, lest it meet an infinity."""
        given, directions = [x, *inputs.closed_over], [move, *changes.closed_over]
        places = [i for i, direction in enumerate(directions) if _is_change(direction)]

        def of_changing(*changing: Any) -> Any:
            new = dict(zip(places, changing))
            moved, *closed_over = (new.get(i, old) for i, old in enumerate(given))
            return evaluate(closed_over, as_params(moved, point))

        return change_of(of_changing, [given[i] for i in places], [directions[i] for i in places])

    def gradient(x: Array) -> Array:
        _, grad = evaluate(inputs.closed_over, as_params(x, point))
        return gradient_of(grad, point)

    # A face holds a coordinate only while the slope presses against it.
    at_upper = known.at_upper & (grad < 0)
    is_held = at_upper | known.at_lower & (known.at_upper | (grad > 0))
    is_held &= jnp.isfinite(x)
    lower, upper = (
        change if _is_change(change) else jnp.zeros_like(x)
        for change in (changes.lower, changes.upper)
    )
    by_faces = jnp.where(is_held, jnp.where(at_upper, upper, lower), 0)
    faces_move = _is_change(changes.lower) or _is_change(changes.upper)

    # The free coordinates have no slope, so the value needs no Hessian.
    (value, _), pull = response(by_faces if faces_move else None)
    hessian = Hessian(gradient, x, is_free=~is_held & jnp.isfinite(x))
    validity = jnp.where(known.success, 1, jnp.nan)
    move = (by_faces - hessian.solve(gradient_of(pull, point))) * validity.astype(x.dtype)
    (_, aux), grad_change = response(move)
    return point, Point(
        params=as_params(move, point),
        value=value * validity.astype(value.dtype),
        grad=grad_change,
        aux=aux,
        grad_norm=optax.tree.zeros_like(point.grad_norm),
    )


_minimum.defjvp(_minimum_jvp, symbolic_zeros=True)


def _is_change(tangent: Any) -> bool:
    return tangent is not None and not isinstance(tangent, SymbolicZero)
