"""`minimize` on small fits, beside SciPy's L-BFGS-B and Optimistix's BFGS. Part of speed.py."""

import time

import diffrax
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
    """Functions that return the minimizer. Ours and SciPy's stop at the same gradient norm.

    Those "in jit" are wrapped in `jax.jit` as a whole, and return nothing but the minimizer.
    """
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

    def with_minimize(x0, data):
        return rpropx.minimize(loss, x0, args=(data,), gtol=GTOL).params

    def with_optimistix(x0, data):
        return optimistix.minimise(loss, bfgs, jnp.asarray(x0), data).value

    def fetched(fit):
        return lambda: np.asarray(fit(x0, data))

    return {
        "minimize": fetched(with_minimize),
        "SciPy": with_scipy,
        "Optimistix": fetched(with_optimistix),
        "minimize in jit": fetched(jax.jit(with_minimize)),
        "Optimistix in jit": fetched(jax.jit(with_optimistix)),
    }


def first_call(solve):
    started = time.perf_counter()
    solve()
    return time.perf_counter() - started


def main():
    with jax.enable_x64():
        speeds = single_fits() | an_ode()
    return speeds | many_fits()


def single_fits():
    rows = {}
    for title, (loss, x0, data) in problems(np.random.default_rng(0)).items():
        calls = solvers(loss, x0, data)
        first = {name: first_call(solve) for name, solve in calls.items()}
        for name in ("minimize", "minimize in jit", "SciPy"):
            assert np.abs(jax.grad(loss)(calls[name](), data)).max() <= GTOL
        rows[title] = first, steps.median_seconds(calls, rounds=15, burst=10)
    firsts, repeats = zip(*rows.values())

    def speed(times, peer, ours="minimize"):
        return table.geometric_mean([seconds[peer] / seconds[ours] for seconds in times])

    for heading, times, unit in [
        ("A repeated call, ms", repeats, 1e-3),
        ("First call, s", firsts, 1),
    ]:
        print(table.header(heading, *calls))
        for title, seconds in zip(rows, times):
            print(table.row(title, *(own / unit for own in seconds.values())))
        print()
    return {
        "A repeated small fit (SciPy)": speed(repeats, "SciPy"),
        "A repeated small fit (Optimistix)": speed(repeats, "Optimistix"),
        "A repeated small fit in jit (SciPy)": speed(repeats, "SciPy", "minimize in jit"),
        "A repeated small fit in jit (Optimistix in jit)": speed(
            repeats, "Optimistix in jit", "minimize in jit"
        ),
        "The first call of a small fit (Optimistix)": speed(firsts, "Optimistix"),
    }


def lotka_volterra(rates):
    def field(_, y, rates):
        return jnp.array([rates[0] - rates[1] * y[1], rates[3] * y[0] - rates[2]]) * y

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0,
        t1=4,
        dt0=0.1,
        y0=jnp.array([10.0, 5.0]),
        args=rates,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-7),
        throw=False,
    )
    return ((solution.ys - 5) ** 2).mean()


def an_ode():
    rates = jnp.array([1.1, 0.4, 0.4, 0.1])
    alone = first_call(lambda: jax.jit(jax.value_and_grad(lotka_volterra))(rates))
    jax.clear_caches()
    ours = first_call(lambda: rpropx.minimize(lotka_volterra, rates, max_steps=1))
    print(f"Compiling a Diffrax loss takes {alone:.1f} s, and {ours:.1f} s in `minimize`.\n")
    return {"Compiling minimize of a Diffrax loss (its gradient alone)": alone / ours}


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
    calls = {name: lambda fit=fit: fit(data).block_until_ready() for name, fit in fits.items()}
    first = {name: first_call(call) for name, call in calls.items()}
    seconds = steps.median_seconds(calls, rounds=3, burst=1)
    print(table.header("10,000 decay curves", "Repeated, s", "First call, s", "Largest gradient"))
    for name, fit in fits.items():
        largest = jnp.abs(jax.vmap(jax.grad(decay))(fit(data), data)).max()
        print(table.row(name, seconds[name], first[name], f"{largest:.1e}"))
    speed = seconds["Optimistix"] / seconds["minimize, gtol=1e-4"]
    return {"10,000 fits under vmap, to a like gradient (Optimistix)": speed}
