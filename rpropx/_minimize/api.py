"""`minimize` as users call it."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from rpropx._accelerated.api import accelerated_rprop
from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds, check_bounds_fit
from rpropx._core.leaves import PyTree
from rpropx._core.optimizer import Optimizer
from rpropx._minimize import drive, loop
from rpropx._minimize.history import trim
from rpropx._minimize.objective import Objective
from rpropx._minimize.problem import Problem
from rpropx._minimize.progress import bar_class
from rpropx._minimize.result import Result, RunState
from rpropx._minimize.run import Limits


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    *,
    args: tuple = (),
    optimizer: optax.GradientTransformation | None = None,
    bounds: Bounds | None = None,
    max_steps: int = 10_000,
    gtol: ArrayLike | None = None,
    has_aux: bool = False,
    history: bool = False,
    progress: bool = False,
    state: RunState | None = None,
) -> Result:
    """Minimize `fun(params, *args)` in one compiled loop, and return the best point evaluated.

    It works under `jit` and `vmap`, and cannot be differentiated. Another call with the same `fun`
    and new arrays compiles nothing. `fun` must be deterministic: for mini-batches, see
    docs/choosing.md.

    Args:
        fun: Returns a real scalar, or `(scalar, aux)` with `has_aux=True`.
        x0: The start: a pytree of real or complex arrays or numbers. Integers become floats.
        args: Further arguments of `fun`. Arrays and floats are traced; all else is static.
        optimizer: Any of rpropx's or Optax's. The default is `accelerated_rprop()`.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`. `x0` is projected into
            the box, and `fun` is evaluated only inside it.
        max_steps: The most updates that this call makes.
        gtol: Stop once no entry of the projected gradient exceeds this. `None` goes on until the
            point is stationary at the precision of its dtype, whatever the scale of the loss.
        has_aux: Whether `fun` also returns auxiliary data.
        history: Whether to record a `History`, which `rpropx.plot` draws.
        progress: Whether to show a tqdm progress bar.
        state: The `state` of an earlier result with the same optimizer. The run goes on from
            where that one stopped, and `x0` only gives the structure.

    Examples:
        >>> import jax.numpy as jnp, rpropx
        >>> def loss(p):
        ...     return (p["x"] - 2) ** 2 + (p["y"] - 0.5) ** 2
        >>> result = rpropx.minimize(loss, {"x": 0, "y": 0}, bounds=(0, 1))
        >>> print(result.success, result.params["x"], f"{result.params['y']:.4f}")
        True 1.0 0.5000
    """
    objective = Objective(
        fun=fun,
        args=args if isinstance(args, tuple) else (args,),
        has_aux=has_aux,
        bounds=check_bounds(bounds),
    )
    problem = _problem(objective, optimizer, x0)
    limits = _limits(max_steps, gtol, history)
    _check_state(state, x0)
    tqdm = bar_class() if progress else None

    started = time.perf_counter()
    run = loop.start(problem, x0, state, history_steps=max_steps if history else None)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((run, problem, limits))):
        return loop.result(drive.while_traced(problem, run, limits, tqdm=tqdm))
    result = loop.result(drive.from_python(problem, run, limits, started=started, tqdm=tqdm))
    if result.history is None:
        return result
    return dataclasses.replace(result, history=trim(result.history, int(result.steps)))


def _problem(objective: Objective, optimizer: Any, x0: PyTree) -> Problem:
    if not callable(objective.fun):
        raise TypeError(f"`fun` must be a function of the parameters, but got {objective.fun!r}.")
    if optimizer is None:
        optimizer = accelerated_rprop()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an Optax transformation, but got {optimizer!r}. "
            "Call the factory, as in `optimizer=rpropx.irprop_plus()`."
        )
    check_bounds_fit(objective.bounds, x0)
    # An optimizer that knows the box can undo a step that the box cut short. So if only one of the
    # two has bounds, the other gets them too.
    shares_bounds = isinstance(optimizer, Optimizer) and (
        objective.bounds is None or optimizer.rule.bounds is None
    )
    if shares_bounds and objective.bounds is None:
        objective = objective._replace(bounds=optimizer.rule.bounds)
        check_bounds_fit(objective.bounds, x0)
    elif shares_bounds:
        optimizer = Optimizer.of(dataclasses.replace(optimizer.rule, bounds=objective.bounds))
    if not isinstance(optimizer, optax.GradientTransformationExtraArgs):
        optimizer = optax.GradientTransformation(optimizer.init, optimizer.update)
    return Problem(objective=objective, optimizer=optimizer, optimizer_has_bounds=shares_bounds)


def _limits(max_steps: Any, gtol: Any, history: bool) -> Limits:
    if history or not isinstance(max_steps, jax.core.Tracer):
        max_steps = min(checks.count("max_steps", max_steps, at_least=0), np.iinfo(np.int32).max)
    if gtol is not None:
        fix = "None runs to the limit of the precision."
        gtol = checks.number("gtol", gtol, is_valid=lambda x: x >= 0, must_be="at least 0", fix=fix)
    return Limits(max_steps=max_steps, gtol=gtol)


def _check_state(state: Any, x0: PyTree) -> None:
    if state is None:
        return
    if not isinstance(state, RunState):
        raise TypeError(
            f"`state` must be the `state` of an earlier result, but got a {type(state).__name__}."
        )
    expected, got = (jax.tree.map(np.shape, tree) for tree in (state.current, x0))
    if jax.tree.flatten(expected) != jax.tree.flatten(got):
        raise ValueError(
            f"`state` belongs to parameters of shapes {expected}, but `x0` has {got}. "
            "Leave `state` out to start a new run."
        )
