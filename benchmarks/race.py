"""How each contender is run and measured, and how two are compared.

A contender's *curve* is its best loss after each evaluation, as a median over the seeds. The target
is the lowest loss that any peer reaches within the budget, eased by 1e-4 of the way down.
"""

import contextlib
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax import lax
from jax.flatten_util import ravel_pytree

BUDGET, SEEDS = 1000, 3
ADAM_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def starts(problem):
    return [problem.init(jax.random.key(seed)) for seed in range(SEEDS)]


def one_evaluation_per_step(make_optimizer, problem, project=False):
    """A run returns the loss of each step and its count of evaluations, until `limit` are used."""

    def run(params, limit, setting):
        optimizer = optax.with_extra_args_support(make_optimizer(setting))

        def step(i, carry):
            params, state, values = carry
            value, grads = jax.value_and_grad(problem.loss)(params)
            updates, state = optimizer.update(grads, state, params, value=value)
            params = optax.apply_updates(params, updates)
            if project and problem.bounds is not None:
                params = jax.tree.map(lambda x: jnp.clip(x, *problem.bounds), params)
            return params, state, values.at[i].set(value)

        start = params, optimizer.init(params), jnp.full(BUDGET, np.inf)
        return lax.fori_loop(0, limit, step, start)[2], jnp.ones(BUDGET, "int32")

    return jax.jit(run)


def optax_lbfgs(problem):
    optimizer, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(problem.loss)

    def run(params, limit):
        def step(carry):
            params, state, i, values, costs = carry
            value, grads = evaluate(params, state=state)
            updates, state = optimizer.update(
                grads, state, params, value=value, grad=grads, value_fn=problem.loss
            )
            values = values.at[i].set(optax.tree.get(state, "value"))
            costs = costs.at[i].set(optax.tree.get(state, "num_linesearch_steps"))
            return optax.apply_updates(params, updates), state, i + 1, values, costs

        values = jnp.full(BUDGET, np.inf).at[0].set(problem.loss(params))
        start = params, optimizer.init(params), 1, values, jnp.zeros(BUDGET, "int32").at[0].set(1)
        return lax.while_loop(lambda c: (c[4].sum() < limit) & (c[2] < BUDGET), step, start)[3:]

    return jax.jit(run)


def scipy_lbfgsb(problem):
    example, unravel = ravel_pytree(starts(problem)[0])
    evaluate = jax.jit(jax.value_and_grad(lambda x: problem.loss(unravel(x))))
    bounds = None
    if problem.bounds is not None:
        bounds = scipy.optimize.Bounds(
            *(
                np.broadcast_to(np.ravel(open_side if side is None else side), example.shape)
                for side, open_side in zip(problem.bounds, (-np.inf, np.inf))
            )
        )

    def run(params, limit):
        values = []

        def objective(x):
            if len(values) == limit:
                raise StopIteration
            value, grad = evaluate(x.astype(np.float32))
            values.append(float(value))
            return values[-1], np.asarray(grad, float)

        x = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(float)
        options = dict(ftol=0, gtol=0, maxfun=BUDGET, maxiter=BUDGET)
        with contextlib.suppress(StopIteration):
            scipy.optimize.minimize(
                objective, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options
            )
        return values + [np.inf] * (BUDGET - len(values)), np.ones(BUDGET, int)

    return run


def peers(problem):
    """The contenders to beat. `optax.lbfgs` has no bounds, so there L-BFGS-B stands in for it."""
    adam = one_evaluation_per_step(optax.adam, problem, project=True)
    rprop = one_evaluation_per_step(optax.rprop, problem, project=True)
    return {
        **{f"adam {rate:g}": functools.partial(adam, setting=rate) for rate in ADAM_RATES},
        "optax.rprop": functools.partial(rprop, setting=0.01),
        "lbfgs": optax_lbfgs(problem) if problem.bounds is None else scipy_lbfgsb(problem),
    }


def curve(run, problem):
    curves = []
    for params in starts(problem):
        values, costs = map(np.asarray, run(params, BUDGET))
        best = np.fmin.accumulate(np.nan_to_num(values, nan=np.inf))
        curves.append(best[np.searchsorted(costs.cumsum(), np.arange(1, BUDGET + 1), "right") - 1])
    return np.median(curves, 0)


def target_of(peer_curves):
    best = min(peer_curves, key=lambda curve: curve[-1])
    return best[-1] + 1e-4 * (best[0] - best[-1])


def evaluations_to(target, curve):
    """A contender that misses the target is charged twice the budget."""
    return int(np.argmax(curve <= target)) + 1 if curve[-1] <= target else 2 * BUDGET


def seconds_to(evaluations, runs, problem, rounds=3):
    """The median time of each run, cut off at its own count of evaluations. The runs alternate."""
    times = {name: [] for name in runs}
    for params in starts(problem) * rounds:
        for name, run in runs.items():
            limit = min(evaluations[name], BUDGET)
            started = time.perf_counter()
            jax.block_until_ready(run(params, limit))
            times[name].append((time.perf_counter() - started) * evaluations[name] / limit)
    return {name: float(np.median(seconds)) for name, seconds in times.items()}
