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
from rpropx._minimize.problem import Problem
from rpropx._minimize.result import Result, RunState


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
    problem = _problem(fun, x0, args, has_aux, optimizer, check_bounds(bounds))
    limits = _limits(max_steps, gtol, history)
    _check_state(state, x0)
    tqdm = drive.progress_bar_class() if progress else None

    started = time.perf_counter()
    run = loop.start(problem, x0, state, max_steps if history else None)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((run, problem, limits))):
        return loop.result(drive.while_traced(problem, run, limits, tqdm))
    result = loop.result(drive.from_python(problem, run, limits, started, tqdm))
    if result.history is None:
        return result
    return dataclasses.replace(result, history=trim(result.history, int(result.steps)))


def _problem(
    fun: Any, x0: PyTree, args: Any, has_aux: bool, optimizer: Any, bounds: Bounds | None
) -> Problem:
    if not callable(fun):
        raise TypeError(f"`fun` must be a function of the parameters, but got {fun!r}.")
    if optimizer is None:
        optimizer = accelerated_rprop()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an Optax transformation, but got {optimizer!r}. "
            "Call the factory, as in `optimizer=rpropx.irprop_plus()`."
        )
    check_bounds_fit(bounds, x0)
    # An optimizer that knows the box can undo a step that the box cut short.
    shared = isinstance(optimizer, Optimizer) and (bounds is None or optimizer.rule.bounds is None)
    if shared and bounds is None:
        bounds = optimizer.rule.bounds
        check_bounds_fit(bounds, x0)
    elif shared:
        optimizer = Optimizer.of(dataclasses.replace(optimizer.rule, bounds=bounds))
    if not isinstance(optimizer, optax.GradientTransformationExtraArgs):
        optimizer = optax.GradientTransformation(optimizer.init, optimizer.update)
    return Problem(
        fun, args if isinstance(args, tuple) else (args,), has_aux, optimizer, bounds, shared
    )


def _limits(max_steps: Any, gtol: Any, history: bool) -> loop.Limits:
    if history or not isinstance(max_steps, jax.core.Tracer):
        max_steps = min(checks.count("max_steps", max_steps, at_least=0), np.iinfo(np.int32).max)
    if gtol is not None:
        fix = "None runs to the limit of the precision."
        gtol = checks.number("gtol", gtol, is_valid=lambda x: x >= 0, must_be="at least 0", fix=fix)
    return loop.Limits(max_steps, gtol)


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
