"""`minimize` as users call it."""

import contextlib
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
from rpropx._core.settings import check_not_narrowed
from rpropx._minimize import drive
from rpropx._minimize.call import Call, check_args
from rpropx._minimize.ending import result_of
from rpropx._minimize.frozen import frozen_entries, spread_frozen
from rpropx._minimize.hosts import ties_of
from rpropx._minimize.programs import program_for
from rpropx._minimize.progress import bar_class
from rpropx._minimize.result import Result, RunState
from rpropx._minimize.run import NO_END, Limits, Pause
from rpropx._minimize.static import has_tracers
from rpropx._minimize.variables import Variables, as_arrays, only_arrays, variables_of

_DEFAULT_OPTIMIZER = accelerated_rprop()


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    *,
    args: tuple = (),
    optimizer: optax.GradientTransformation | None = None,
    bounds: Bounds | None = None,
    frozen: PyTree = None,
    max_steps: int = 10_000,
    gtol: ArrayLike | None = None,
    has_aux: bool = False,
    history: bool = False,
    progress: bool = False,
    callback: Callable[[Result], Any] | None = None,
    validate: Callable[[PyTree], Any] | None = None,
    check_every: int = 10,
    patience: int = 10,
    state: RunState | None = None,
) -> Result:
    """Minimize `fun(params, *args)` in one compiled loop, and return the best point of the run.

    `success` means that this point is a local minimum, as far as the loss's own noise can tell.
    It works under `jit` and `vmap`, and `params`, `value`, `grad` and `aux` have the derivatives of
    that minimum. Another call with the same `fun` and new arrays compiles nothing. `fun` must be
    deterministic: for mini-batches, see docs/choosing.md. docs/minimize.md has the details.

    Args:
        fun: Returns a real scalar, or `(scalar, aux)` with `has_aux=True`.
        x0: The start: a pytree of real or complex arrays or numbers. Integers become floats.
            Booleans, random keys and infinite entries stay as they are. Of an Equinox or Flax NNX
            model, only the parameters train.
        args: Further arguments of `fun`. Arrays and floats are traced; all else is static.
        optimizer: Any of rpropx's or Optax's. The default is `accelerated_rprop()`.
        bounds: `(lower, upper)`, each a number, list, array, pytree or `None`. `x0` is projected
            into the box, and `fun` is evaluated only inside it. The optimizer's bounds count too.
        frozen: Booleans in a pytree like `x0`, or in a prefix of one, down to single entries. Where
            it is true, `x0` stays exactly as it is.
        max_steps: The most updates that this call makes.
        gtol: Stop once no entry of the projected gradient exceeds this. `None` goes on to a
            local minimum, whatever the scale of the loss.
        has_aux: Whether `fun` also returns auxiliary data.
        history: Whether to record a `History`, which `rpropx.plot` draws.
        progress: Whether to show a tqdm progress bar.
        callback: Gets the `Result` so far every `check_every` steps, and stops the run by returning
            true. It runs in Python, and so not under `jit`, `vmap` or `grad`.
        validate: A loss of the parameters alone, evaluated every `check_every` steps. `params` is
            then the point at which it was lowest.
        check_every: The number of steps between calls of `callback` and of `validate`.
        patience: The run stops after so many calls of `validate` without a new low.
        state: The `state` of an earlier result with the same optimizer. The run goes on from
            where that one stopped, and `x0` only gives the structure and what is not trained. If
            the loss has changed, this is a warm start on the new one.

    Examples:
        >>> import jax.numpy as jnp, rpropx
        >>> def loss(p):
        ...     return (p["x"] - 2) ** 2 + (p["y"] - 0.5) ** 2
        >>> result = rpropx.minimize(loss, {"x": 0, "y": 0}, bounds=(0, 1))
        >>> print(result.success, result.params["x"], f"{result.params['y']:.4f}")
        True 1.0 0.5000
    """
    _check_functions(fun, callback=callback, validate=validate)
    limits = _limits(max_steps, gtol, history)
    if callback is not None or validate is not None:
        limits = limits._replace(
            check_every=checks.count("check_every", check_every, at_least=1),
            patience=checks.count("patience", patience, at_least=1),
        )
    tqdm = bar_class() if progress else None

    ties, x0, optimizer = ties_of(x0), as_arrays(x0), _optimizer(optimizer)
    arrays, bounds = only_arrays(x0), check_bounds(bounds)
    check_bounds_fit(bounds, arrays)
    frozen = spread_frozen(frozen, arrays)
    variables = _variables(x0, optimizer, state, ties=ties, frozen=frozen)
    params = variables.pack(x0)
    call = Call(
        fun=fun,
        args=check_args(args),
        has_aux=bool(has_aux),
        variables=variables,
        bounds=_packed_bounds(bounds, arrays, variables),
        frozen=frozen_entries(frozen, params, variables),
        optimizer=_packed_optimizer(optimizer, arrays, variables),
        validate=validate,
    )
    _check_state(state, params)
    if state is not None:
        params = state.best
    with program_for(call, runs_user_code=callback is not None) as program:
        if not has_tracers((program.traced, params, state, limits)):
            pause = Pause(1, None if callback is None else 0)
            rows = drive.BUFFER_ROWS if history else None
            if run := program.start(params, limits, pause, history_rows=rows):
                return drive.from_python(
                    program, run, state, limits, variables=variables, tqdm=tqdm, callback=callback
                )
        if callback is not None:
            raise TypeError(
                "`callback` runs in Python, so it cannot be used under `jit`, `vmap` or `grad`. "
                "Call `minimize` outside of them, since it compiles its own loop. Or use "
                "`validate` to stop a run, and `history=True` to log it."
            )
        rows = limits.max_steps + 1 if history else None
        run, ending = program.solve(params, state, limits, history_rows=rows, tqdm=tqdm)
        return result_of(run, ending, variables)


def _check_functions(fun: Any, **optional: Any) -> None:
    if not callable(fun):
        raise TypeError(f"`fun` must be a function of the parameters, but got {fun!r}.")
    for name, function in optional.items():
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` must be a function or None, but got {function!r}.")


def _optimizer(optimizer: Any) -> optax.GradientTransformation:
    if optimizer is None:
        return _DEFAULT_OPTIMIZER
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an Optax transformation, but got {optimizer!r}. "
            "Call the factory, as in `optimizer=rpropx.irprop_plus()`."
        )
    if isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return optimizer
    return optax.GradientTransformation(optimizer.init, optimizer.update)


def _variables(x0: PyTree, optimizer: Any, state: Any, **options: Any) -> Variables:
    """The variables, with many numbers packed into one array wherever the optimizer allows it."""
    # Any other optimizer may treat parameters by their names, which only lists and tuples lack.
    is_bare = isinstance(optimizer, Optimizer)
    variables = variables_of(x0, packs=(list, tuple, dict) if is_bare else (list, tuple), **options)
    if not variables.is_packed:
        return variables
    loose = variables_of(x0, packs=(), **options)
    if isinstance(state, RunState):
        was_loose = len(jax.tree.leaves(state.current)) == len(jax.tree.leaves(loose.pack(x0)))
        return loose if was_loose else variables
    if is_bare:
        return variables
    with contextlib.suppress(TypeError, ValueError):
        jax.eval_shape(optimizer.init, variables.pack(x0))
        return variables
    return loose  # The optimizer has a setting for each entry, such as a mask.


def _packed_bounds(bounds: Bounds | None, x0: PyTree, variables: Variables) -> Bounds | None:
    if bounds is None or variables.is_plain:
        return bounds
    lower, upper = spread_bounds(bounds, x0)
    return variables.pack(lower, blank=-np.inf), variables.pack(upper, blank=np.inf)


def _packed_optimizer(optimizer: Any, x0: PyTree, variables: Variables) -> Any:
    if not isinstance(optimizer, Optimizer):
        return optimizer
    rule = optimizer.rule
    if variables.is_plain:
        return rule
    rates = rule.learning_rate
    if not np.isscalar(rates):
        rates = variables.pack(spread("learning_rate", rates, x0))
    bounds = _packed_bounds(rule.bounds, x0, variables)
    return dataclasses.replace(rule, learning_rate=rates, bounds=bounds)


def _limits(max_steps: Any, gtol: Any, history: bool) -> Limits:
    if history or not isinstance(max_steps, jax.core.Tracer):
        max_steps = min(checks.count("max_steps", max_steps, at_least=0), NO_END)
    if gtol is not None:
        fix = "None runs to the limit of the precision."
        gtol = checks.number("gtol", gtol, is_valid=lambda x: x >= 0, must_be="at least 0", fix=fix)
    return Limits(max_steps=max_steps, gtol=gtol, check_every=None, patience=None)


def _check_state(state: Any, x0: PyTree) -> None:
    if state is None:
        return
    if not isinstance(state, RunState):
        raise TypeError(
            f"`state` must be the `state` of an earlier result, but got a {type(state).__name__}."
        )
    check_not_narrowed(state)
    expected, got = (jax.tree.map(np.shape, tree) for tree in (state.current, x0))
    if jax.tree.flatten(expected) != jax.tree.flatten(got):
        raise ValueError(
            f"`state` belongs to parameters of shapes {expected}, but `x0` has {got}. "
            "Leave `state` out to start a new run, as also after freezing other leaves."
        )
