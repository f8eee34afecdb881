"""`minimize` as users call it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from rpropx._accelerated.api import accelerated_rprop
from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds, check_bounds_fit, spread_bounds
from rpropx._core.leaves import PyTree, spread
from rpropx._core.optimizer import Optimizer
from rpropx._minimize import drive
from rpropx._minimize.call import Call, check_args
from rpropx._minimize.derivatives import refusing_derivatives
from rpropx._minimize.programs import program_for
from rpropx._minimize.progress import bar_class
from rpropx._minimize.result import Result, RunState
from rpropx._minimize.run import NO_END, Limits, Run
from rpropx._minimize.static import has_tracers
from rpropx._minimize.variables import Variables, as_arrays, variables_of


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
    """Minimize `fun(params, *args)` in one compiled loop, and return the best point of the run.

    `success` means that this point is a local minimum, as far as the loss's own noise can tell.
    It works under `jit` and `vmap`, and cannot be differentiated. Another call with the same `fun`
    and new arrays compiles nothing. `fun` must be deterministic: for mini-batches, see
    docs/choosing.md. docs/minimize.md has the details.

    Args:
        fun: Returns a real scalar, or `(scalar, aux)` with `has_aux=True`.
        x0: The start: a pytree of real or complex arrays or numbers. Integers become floats.
            Booleans, random keys and infinite entries stay as they are.
        args: Further arguments of `fun`. Arrays and floats are traced; all else is static.
        optimizer: Any of rpropx's or Optax's. The default is `accelerated_rprop()`.
        bounds: `(lower, upper)`, each a number, list, array, pytree or `None`. `x0` is projected
            into the box, and `fun` is evaluated only inside it. The optimizer's bounds count too.
        max_steps: The most updates that this call makes.
        gtol: Stop once no entry of the projected gradient exceeds this. `None` goes on to a
            local minimum, whatever the scale of the loss.
        has_aux: Whether `fun` also returns auxiliary data.
        history: Whether to record a `History`, which `rpropx.plot` draws.
        progress: Whether to show a tqdm progress bar.
        state: The `state` of an earlier result with the same optimizer. The run goes on from
            where that one stopped, and `x0` only gives the structure. If the loss has changed,
            this is a warm start on the new one.

    Examples:
        >>> import jax.numpy as jnp, rpropx
        >>> def loss(p):
        ...     return (p["x"] - 2) ** 2 + (p["y"] - 0.5) ** 2
        >>> result = rpropx.minimize(loss, {"x": 0, "y": 0}, bounds=(0, 1))
        >>> print(result.success, result.params["x"], f"{result.params['y']:.4f}")
        True 1.0 0.5000
    """
    if not callable(fun):
        raise TypeError(f"`fun` must be a function of the parameters, but got {fun!r}.")
    x0, optimizer, bounds = as_arrays(x0), _optimizer(optimizer), check_bounds(bounds)
    check_bounds_fit(bounds, x0)
    limits = _limits(max_steps, gtol, history)
    tqdm = bar_class() if progress else None

    variables = _variables(x0, optimizer, state)
    call = Call(
        fun=fun,
        args=check_args(args),
        has_aux=has_aux,
        bounds=_packed_bounds(bounds, x0, variables),
        optimizer=_packed_optimizer(optimizer, x0, variables),
        variables=variables,
    )
    params = variables.pack(x0)
    _check_state(state, params)
    if state is not None:
        params = state.best
    with program_for(call) as program:
        if not has_tracers((program.traced, params, state, limits)):
            run = program.start(params, history_rows=drive.BUFFER_ROWS if history else None)
            if program.is_concrete(run, limits):
                return _result(drive.from_python(program, run, state, limits, tqdm=tqdm), variables)
        rows = limits.max_steps + 1 if history else None
        run = refusing_derivatives(
            lambda: program.solve(params, state, limits, history_rows=rows, tqdm=tqdm)
        )
        return _result(run, variables)


def _optimizer(optimizer: Any) -> optax.GradientTransformation:
    if optimizer is None:
        return accelerated_rprop()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an Optax transformation, but got {optimizer!r}. "
            "Call the factory, as in `optimizer=rpropx.irprop_plus()`."
        )
    if isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return optimizer
    return optax.GradientTransformation(optimizer.init, optimizer.update)


def _variables(x0: PyTree, optimizer: Any, state: Any) -> Variables:
    """The variables, with many numbers packed into one array wherever the optimizer allows it."""
    # Any other optimizer may treat parameters by their names, which only lists and tuples lack.
    is_bare = isinstance(optimizer, Optimizer)
    variables = variables_of(x0, packs=(list, tuple, dict) if is_bare else (list, tuple))
    if not variables.is_packed:
        return variables
    loose = variables_of(x0, packs=())
    if isinstance(state, RunState):
        was_loose = len(jax.tree.leaves(state.current)) == len(jax.tree.leaves(loose.pack(x0)))
        return loose if was_loose else variables
    if is_bare:
        return variables
    try:
        jax.eval_shape(optimizer.init, variables.pack(x0))
    except (TypeError, ValueError):  # It has a setting for each entry, such as a mask.
        return loose
    return variables


def _packed_bounds(bounds: Bounds | None, x0: PyTree, variables: Variables) -> Bounds | None:
    if bounds is None or variables.is_plain:
        return bounds
    lower, upper = spread_bounds(bounds, x0)
    return variables.pack(lower, blank=-np.inf), variables.pack(upper, blank=np.inf)


def _packed_optimizer(optimizer: Any, x0: PyTree, variables: Variables) -> Any:
    if not isinstance(optimizer, Optimizer) or variables.is_plain:
        return optimizer
    rule = optimizer.rule
    rates = rule.learning_rate
    if not np.isscalar(rates):
        rates = variables.pack(spread("learning_rate", rates, x0))
    bounds = _packed_bounds(rule.bounds, x0, variables)
    return Optimizer.of(dataclasses.replace(rule, learning_rate=rates, bounds=bounds))


def _result(run: Run, variables: Variables) -> Result:
    best = run.best
    return Result(
        params=variables.unpack(best.params),
        value=best.value,
        grad=variables.unpack_gradient(best.grad),
        aux=best.aux,
        steps=run.steps,
        evaluations=run.evaluations,
        status=run.phase,
        success=run.success,
        state=RunState(
            opt_state=run.opt_state,
            current=run.current.params,
            best=best.params,
            reach=run.reach,
            moved=run.moved,
            tally=run.tally,
            version=run.version,
        ),
        history=run.history,
    )


def _limits(max_steps: Any, gtol: Any, history: bool) -> Limits:
    if history or not isinstance(max_steps, jax.core.Tracer):
        max_steps = min(checks.count("max_steps", max_steps, at_least=0), NO_END)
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
