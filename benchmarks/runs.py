"""Turn an optimizer and a problem into a run, as curves.py defines it."""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax import lax
from jax.flatten_util import ravel_pytree


def precision():
    """The name of the dtype that problems are now made in."""
    return "float64" if jax.config.jax_enable_x64 else "float32"


def one_evaluation_per_step(make_optimizer, problem, length, *, project=False):
    """A compiled `run(start, limit, setting)` of the Optax optimizer `make_optimizer(setting)`.

    Another `setting`, or another `limit` of up to `length`, compiles nothing. With `project`, each
    step is clipped to the bounds, for optimizers that do not know them.
    """

    def run(start, limit, setting=None):
        optimizer = optax.with_extra_args_support(make_optimizer(setting))

        def step(i, carry):
            params, state, losses = carry
            value, grads = jax.value_and_grad(problem.loss)(params)
            updates, state = optimizer.update(grads, state, params, value=value)
            params = optax.apply_updates(params, updates)
            if project and problem.bounds is not None:
                params = jax.tree.map(lambda x: jnp.clip(x, *problem.bounds), params)
            return params, state, losses.at[i].set(value)

        carry = start, optimizer.init(start), jnp.full(length, np.inf)
        _, _, losses = lax.fori_loop(0, limit, step, carry)
        return losses

    return jax.jit(run)


def optax_lbfgs(problem, length):
    """A compiled run of `optax.lbfgs`. A step's loss counts once its line search has ended."""
    optimizer, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(problem.loss)

    def run(start, limit):
        def unfinished(carry):
            _, _, used, _ = carry
            return used < limit

        def step(carry):
            params, state, used, losses = carry
            value, grads = evaluate(params, state=state)
            updates, state = optimizer.update(
                grads, state, params, value=value, grad=grads, value_fn=problem.loss
            )
            used += jnp.maximum(optax.tree.get(state, "num_linesearch_steps"), 1)
            losses = losses.at[used - 1].set(optax.tree.get(state, "value"), mode="drop")
            return optax.apply_updates(params, updates), state, used, losses

        losses = jnp.full(length, np.inf).at[0].set(problem.loss(start))
        *_, losses = lax.while_loop(unfinished, step, (start, optimizer.init(start), 1, losses))
        return losses

    return jax.jit(run)


class Trace(NamedTuple):
    losses: list[float]
    best_point: np.ndarray


class _OutOfEvaluations(Exception):
    pass


def trace(solver, evaluate, start, limit):
    """Run a NumPy `solver(objective, start)` until it returns, or has used `limit` evaluations.

    `evaluate` and `objective` both give the loss and the gradient. Asking again for the latest
    point is free, because SciPy's line searches ask for the two apart.
    """
    losses, best_point, lowest = [], start, np.inf
    latest_point, latest = None, None

    def objective(x):
        nonlocal best_point, lowest, latest_point, latest
        if latest_point is None or not np.array_equal(x, latest_point):
            if len(losses) == limit:
                raise _OutOfEvaluations
            value, grad = evaluate(x)
            value = float(np.asarray(value))
            latest_point, latest = x.copy(), (value, np.array(grad, float))
            losses.append(value)
            if value < lowest:
                best_point, lowest = latest_point, value
        return latest

    # A line search may try points where the loss overflows, and recovers from that by itself.
    with contextlib.suppress(_OutOfEvaluations), np.errstate(all="ignore"):
        solver(objective, np.array(start, float))
    return Trace(losses=losses, best_point=best_point)


def on_host(problem, example):
    """A `run(start, limit, solver)` for NumPy solvers, which all share one compiled loss.

    The solver's own arithmetic is float64. Each point is rounded to the precision of `example`,
    which is a start, and the loss and gradient are computed in that precision.
    """
    flat, unravel = ravel_pytree(example)
    compiled = jax.jit(jax.value_and_grad(lambda x: problem.loss(unravel(x))))

    def run(start, limit, solver):
        start = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(start)])
        return trace(solver, lambda x: compiled(x.astype(flat.dtype)), start, limit).losses

    return run


def flat_bounds(bounds, size):
    """A problem's `(lower, upper)` as SciPy takes them. A side is a number, an array or `None`."""
    if bounds is None:
        return None
    lower, upper = bounds
    sides = -np.inf if lower is None else lower, np.inf if upper is None else upper
    return scipy.optimize.Bounds(*(np.broadcast_to(np.ravel(side), size) for side in sides))
