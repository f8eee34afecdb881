"""Final full-data loss of `minibatch_rprop`, at its defaults, against tuned Adam.

Each figure is a loss (median of three seeds) over that of the best of six cosine-decayed Adams on
the same problem, so below 1 is a win. Run: python benchmarks/minibatch.py [problem ...]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import table
from curves import SEEDS
from problems.noisy import NOISY
from race import ADAM_RATES

import rpropx


def final_loss(problem, make_optimizer, evaluated=lambda state, params: params):
    """A function from the optimizer's setting to the median final loss on all the data."""

    @jax.jit
    def run(seed, setting):
        optimizer = make_optimizer(setting)
        init_key, rows_key, noise_key, final_key = jax.random.split(jax.random.key(seed), 4)

        def step(carry, inputs):
            params, state = carry
            updates, state = optimizer.update(
                jax.grad(problem.loss)(params, *inputs), state, params
            )
            return (optax.apply_updates(params, updates), state), None

        params = problem.init(init_key)
        rows = jax.random.randint(rows_key, (problem.steps, problem.batch), 0, problem.rows)
        inputs = rows, jax.random.split(noise_key, problem.steps)
        params, state = jax.lax.scan(step, (params, optimizer.init(params)), inputs)[0]
        # Twenty passes average out the noise of a variational loss.
        everything = jnp.tile(jnp.arange(problem.rows), 20 if "log_scale" in params else 1)
        return problem.loss(evaluated(state, params), everything, final_key)

    def median(setting=None):
        return np.median(np.nan_to_num([run(seed, setting) for seed in range(SEEDS)], nan=np.inf))

    return median


def tuned_adam(problem):
    adam = final_loss(problem, lambda r: optax.adam(optax.cosine_decay_schedule(r, problem.steps)))
    return min((adam(rate), rate) for rate in ADAM_RATES)


def contenders(problem):
    schedule_free = final_loss(
        problem,
        lambda rate: optax.contrib.schedule_free_adamw(rate, warmup_steps=100),
        optax.contrib.schedule_free_eval_params,
    )
    return {
        "minibatch_rprop": final_loss(problem, lambda _: rpropx.minibatch_rprop())(),
        "Adam, 1e-3": final_loss(problem, optax.adam)(1e-3),
        "schedule-free, default": schedule_free(0.0025),
        "schedule-free, best of six": min(map(schedule_free, ADAM_RATES)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(NOISY))
    names = parser.parse_args().problems
    for held_out, title in ((False, "Tuning"), (True, "Set aside")):
        rows = []
        for name in [name for name in names if NOISY[name].held_out == held_out]:
            problem = NOISY[name].make()
            (best, rate), losses = tuned_adam(problem), contenders(problem)
            if not rows:
                print(table.header(title, "batch", "steps", "tuned Adam (rate)", *losses))
            rows.append([loss / best for loss in losses.values()])
            sizes = problem.batch, problem.steps
            print(table.row(name, *sizes, f"{best:.4g} ({rate:g})", *rows[-1]), flush=True)
        if rows:
            print(table.row("**geometric mean**", "", "", "", *table.geometric_mean(rows)), "\n")


if __name__ == "__main__":
    main()
