"""What a run has to show, whenever its loop returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either
from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast
from rpropx._minimize import bookkeeping, stopping, validation
from rpropx._minimize.check.vector import as_params, as_vector, faces_of, gradient_of
from rpropx._minimize.findings import Finding, Status, is_minimum
from rpropx._minimize.objective import Objective, Point, parts_of
from rpropx._minimize.result import RUN_STATE_VERSION, Result, RunState, Validated
from rpropx._minimize.run import Limits, Run
from rpropx._minimize.variables import Variables


class Ending(NamedTuple):
    """The parts of a `Result` that a `Run` does not hold as they are.

    Attributes:
        point: The point to return, or `None` if that can only be the best one.
        on_bound, frozen: As in `Result`.
        success: Whether that point has passed a check, or meets `gtol`.
        tally: The fields of the saved `Tally` that differ from the run's own.
        version: That of the `RunState`.
    """

    point: Point | None
    on_bound: PyTree
    frozen: PyTree
    success: Array
    tally: dict[str, Array]
    version: Array


def ending_of(objective: Objective, run: Run, limits: Limits) -> Ending:
    success = stopping.is_success(bookkeeping.facts(run, limits), run.tally.finding)
    value, grad_norm = cast((run.best.value, run.best.grad_norm), run.tally.value.dtype)
    is_cut = run.is_running | run.is_in(Status.STEP_LIMIT) | run.is_in(Status.STOPPED)
    point, tally = None, {"value": value, "grad_norm": grad_norm, "has_ended": ~is_cut}
    if run.validation is not None:
        is_earlier = validation.is_earlier(run.validation)
        point, success = either(is_earlier, run.validation.point, run.best), success & ~is_earlier
        tally["finding"] = jnp.where(is_earlier, int(Finding.UNCHECKED), run.tally.finding)
    on_bound, frozen = _held(objective, run, point or run.best)
    return Ending(point, on_bound, frozen, success, tally, jnp.int32(RUN_STATE_VERSION))


def faces_reached(objective: Objective, run: Run, point: Point) -> tuple[Array, Array]:
    """For each coordinate of `point`, whether it is on its lower face, and on its upper one.

    A projected optimizer can end a hair from a face. At a minimum that counts as on it, if the
    coordinate's slope is too steep for its curvature to level off before the face.
    """
    x, grad = as_vector(parts_of(point.params), point), gradient_of(point.grad, point)
    lower, upper = faces_of(objective, point)
    stiffness = run.check.opened().noise.stiffness
    is_checked = is_minimum(run.tally.finding) & (point.value == run.best.value)

    def is_reached(distance: Array, push: Array) -> Array:
        return (distance <= 0) | is_checked & (push > stiffness * distance)

    return is_reached(x - lower, grad), is_reached(upper - x, -grad)


def _held(objective: Objective, run: Run, point: Point) -> tuple[PyTree, PyTree]:
    """Which entries are on a face of the box, and which have no room to move at all."""
    if objective.bounds is None:
        return None, None
    at_lower, at_upper = faces_reached(objective, run, point)

    def per_leaf(flags: Array) -> PyTree:
        # The two parts of a complex entry are joined as a number, which is true if either is.
        return jax.tree.map(lambda number: number.astype(bool), as_params(flags, point))

    return per_leaf(at_lower ^ at_upper), per_leaf(at_lower & at_upper)


def result_of(run: Run, ending: Ending, variables: Variables) -> Result:
    """This only rearranges arrays, so that a call from Python has nothing more to compile."""
    point, saved = ending.point or run.best, run.validation
    validated = saved and Validated(saved.point.params, saved.lowest, saved.misses, saved.due)
    return Result(
        params=variables.unpack(point.params),
        value=point.value,
        grad=variables.unpack_trained(point.grad),
        aux=point.aux,
        on_bound=None if ending.on_bound is None else variables.unpack_trained(ending.on_bound),
        frozen=None if ending.frozen is None else variables.unpack_trained(ending.frozen),
        steps=run.steps,
        evaluations=run.evaluations,
        status=run.phase,
        success=ending.success,
        state=RunState(
            opt_state=run.opt_state,
            current=run.current.params,
            best=run.best.params,
            reach=run.reach,
            moved=run.moved,
            tally=run.tally._replace(**ending.tally),
            validated=validated,
            version=ending.version,
        ),
        history=run.history,
    )
