"""`minimize` on small fits, beside SciPy's L-BFGS-B and Optimistix's BFGS. Part of speed.py."""

import contextlib
import io
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
import steps
import table

import rpropx

GTOL = 1e-6
TIMES = np.linspace(0, 4, 40)


def rosenbrock(x, data):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (data - x[:-1]) ** 2).sum()


def decay(x, data):
    return ((x[0] * jnp.exp(-x[1] * jnp.array(TIMES.tolist())) + x[2] - data) ** 2).mean()


def logistic(w, data):
    return optax.sigmoid_binary_cross_entropy(data[:, 1:] @ w, data[:, 0] > 0).mean()


def problems(rng):
    features = rng.standard_normal((200, 21)) @ (np.eye(21) + 0.2 * rng.standard_normal((21, 21)))
    return {
        "Rosenbrock, 5": (rosenbrock, np.zeros(5), 1.0),
        "decay curve, 3": (decay, np.ones(3), 2 * np.exp(-0.6 * TIMES) + rng.normal(0, 0.05, 40)),
        "logistic, 20": (
            logistic,
            np.zeros(20),
            features + np.eye(21)[0] * rng.normal(0, 2, (200, 1)),
        ),
    }


def solvers(loss, x0, data):
    """Functions that return the minimizer. Ours and SciPy's stop at the same gradient norm."""
    evaluate, data = jax.jit(jax.value_and_grad(loss)), jnp.asarray(data)
    bfgs = optimistix.BFGS(rtol=1e-7, atol=1e-7)

    def objective(x):
        value, grad = evaluate(x, data)
        return float(value), np.asarray(grad)

    def with_scipy():
        options = {"gtol": GTOL, "ftol": 0}
        return scipy.optimize.minimize(
            objective, x0, jac=True, method="L-BFGS-B", options=options
        ).x

    def ours(**options):
        with contextlib.redirect_stderr(io.StringIO()):
            return np.asarray(rpropx.minimize(loss, x0, args=(data,), gtol=GTOL, **options).params)

    return {
        "minimize": ours,
        "with a bar": lambda: ours(progress=True),
        "SciPy": with_scipy,
        "Optimistix": lambda: np.asarray(
            optimistix.minimise(loss, bfgs, jnp.asarray(x0), data).value
        ),
    }


def first_call(solve):
    started = time.perf_counter()
    solve()
    return time.perf_counter() - started


def main():
    with jax.enable_x64():
        single_fits()
    many_fits()


def single_fits():
    print(f"Float64, to a gradient of {GTOL}: repeated call in ms (first call in s).\n")
    print(table.header("Problem, size", *solvers(decay, None, 0), "SciPy over minimize"))
    for title, (loss, x0, data) in problems(np.random.default_rng(0)).items():
        calls = solvers(loss, x0, data)
        first = {name: first_call(solve) for name, solve in calls.items()}
        for name in ("minimize", "SciPy"):
            assert np.abs(jax.grad(loss)(calls[name](), data)).max() <= GTOL
        seconds = steps.median_seconds(calls, 9)
        cells = [f"{1e3 * seconds[name]:.2f} ({first[name]:.2f})" for name in calls]
        print(table.row(title, *cells, seconds["SciPy"] / seconds["minimize"]))


def many_fits():
    rng = np.random.default_rng(0)
    data = 2 * np.exp(-rng.uniform(0.3, 2, (10_000, 1)) * TIMES) + rng.normal(0, 0.05, (10_000, 40))
    data, x0, bfgs = jnp.float32(data), jnp.ones(3), optimistix.BFGS(rtol=1e-4, atol=1e-4)
    fits = {
        "minimize": lambda y: rpropx.minimize(decay, x0, args=(y,)).params,
        "minimize, gtol=1e-4": lambda y: rpropx.minimize(decay, x0, args=(y,), gtol=1e-4).params,
        "Optimistix": lambda y: optimistix.minimise(decay, bfgs, x0, y, throw=False).value,
    }
    fits = {name: jax.jit(jax.vmap(fit)) for name, fit in fits.items()}
    seconds = steps.median_seconds(
        {n: lambda f=f: f(data).block_until_ready() for n, f in fits.items()}, 3, 1
    )
    print("\n10,000 decay curves under `vmap`, float32.\n")
    print(table.header("Solver", "seconds", "largest gradient"))
    for name, fit in fits.items():
        largest = jnp.abs(jax.vmap(jax.grad(decay))(fit(data), data)).max()
        print(table.row(name, seconds[name], f"{largest:.1e}"))
