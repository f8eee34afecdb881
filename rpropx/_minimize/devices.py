"""`minimize` on several devices: whether they share one run, or have their own."""

import functools
from collections.abc import Callable

import jax
from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._core.varying import Axes, in_mesh_order, manual_axes, varying_axes, varying_over
from rpropx._minimize.problem import Problem


def axes_of_runs(problem: Problem, x0: PyTree, settings: PyTree) -> Axes:
    """The mesh axes along which the runs differ, in their start, their loss or any setting.

    The start has to vary over all of them. Otherwise JAX would sum the gradients of those runs.
    """
    if not manual_axes():
        return frozenset()
    objective = problem.objective

    def loss(x: PyTree) -> Array:
        value, _ = objective.loss(x)
        return value

    def axes_of(function: Callable[[PyTree], PyTree], x: PyTree) -> Axes:
        return varying_axes(jax.eval_shape(lambda: function(x)))

    def check_is_apart(x: PyTree) -> None:
        if shared := varying_axes(x) - axes_of(loss, x):
            raise ValueError(
                "Inside `shard_map`, the parameters differ along the mesh axes "
                f"{in_mesh_order(shared)}, but the loss is the same along them. For a run on each "
                "device, do not sum the loss over the devices. For sharded parameters, call "
                "`minimize` outside `shard_map`, and use that inside `fun`."
            )

    check_is_apart(x0)
    axes = varying_axes((x0, objective.bounds, settings)) | axes_of(loss, x0)
    axes |= axes_of(functools.partial(_first_step, problem), varying_over(axes, x0))
    check_is_apart(varying_over(axes, x0))
    return axes


def hidden_inputs(problem: Problem, x0: PyTree) -> list[Array]:
    """The arrays that the loss, an Optax optimizer or `validate` read. They may differ by run."""
    if problem.is_bare and problem.validate is None:  # This saves tracing the optimizer.
        return list(jax.make_jaxpr(problem.objective.evaluate)(x0).consts)
    return list(jax.make_jaxpr(functools.partial(_first_step, problem))(x0).consts)


def _first_step(problem: Problem, x: PyTree) -> PyTree:
    validation = None if problem.validate is None else problem.validate(x)
    return problem.step(problem.objective.evaluate(x), problem.init(x)), validation
