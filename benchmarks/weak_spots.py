"""How often `minimize` goes wrong on the three kinds of fit where it is known to.

alike: two components start alike, so the run heads for a saddle on which they coincide.
bounded: badly conditioned least squares in float32, with many bounds.
peaks: a weak peak stands between strong ones, so there are local minima without it.

Run: python benchmarks/weak_spots.py alike bounded peaks
"""

import argparse
import collections
import functools

import false_success
import jax
import jax.numpy as jnp
import numpy as np
import random_least_squares
import table

import rpropx


def decays(components, t):
    heights, rates = components.reshape(-1, 2).T
    return jnp.exp(-t[:, None] * rates) @ heights


def tanh_units(components, t):
    heights, slopes, shifts = components.reshape(-1, 3).T
    return jnp.tanh(t[:, None] * slopes + shifts) @ heights


def lorentzians(components, t):
    heights, places, widths = components.reshape(-1, 3).T
    return (1 / (1 + ((t[:, None] - places) / widths) ** 2)) @ heights


def squared_error(components, model, t, y):
    return ((model(components, t) - y) ** 2).sum()


value_and_grad = jax.jit(jax.value_and_grad(squared_error), static_argnames="model")


def with_scipy(start, model, t, y, method="BFGS"):
    """The loss that SciPy reaches in float64, without tolerances."""
    evaluate = functools.partial(value_and_grad, model=model, t=np.float64(t), y=np.float64(y))
    start = np.float64(start)
    with jax.enable_x64():
        return false_success.with_scipy(evaluate, start, None, method, gtol=0, ftol=0).fun


# For each sum: its model, its inputs, and the true components.
SUMS = {
    "Two exponentials": (decays, np.linspace(0, 4, 30), [[2, 0.5], [1, 3]]),
    "Three exponentials": (decays, np.linspace(0, 6, 60), [[1, 0.2], [2, 1.5], [1.5, 8]]),
    "Two tanh units": (tanh_units, np.linspace(-3, 3, 40), [[1, 2, 2], [0.7, 1, -1.5]]),
}
STARTS_PER_SUM = 1200


def is_beaten(result, rng, *problem):
    """Whether SciPy halves the loss from a point that is within 0.1% of the answer."""
    nudges = 1e-3 * rng.uniform(-1, 1, (3, result.params.size))
    starts = np.float64(result.params) * (1 + nudges)
    return any(with_scipy(start, *problem) < result.value / 2 for start in starts)


def from_alike_starts(model, t, truth, dtype):
    rng, counts = np.random.default_rng(0), collections.Counter()
    truth, t = np.array(truth, dtype), t.astype(dtype)
    y = np.asarray(model(truth, t))
    for _ in range(STARTS_PER_SUM):
        start = rng.uniform(0.7, 1.4, truth.shape)
        # The first two components differ by anything from a rounding error to half their digits.
        difference = np.finfo(dtype).eps ** rng.uniform(0.5, 1)
        start[1] = start[0] * (1 + difference * rng.standard_normal(start[0].shape))
        result = rpropx.minimize(squared_error, start.ravel().astype(dtype), args=(model, t, y))
        # The data have no noise, so the least loss is 0.
        if result.value < 1e-8 * (y @ y):
            counts["exact"] += 1
        elif not result.success:
            counts["no success"] += 1
        else:
            counts["false" if is_beaten(result, rng, model, t, y) else "other"] += 1
    return counts


def alike():
    titles = "Exact fit", "Another minimum", "No `success`", "False `success`"
    print(table.header(f"{STARTS_PER_SUM} starts", *titles))
    for dtype in ("float64", "float32"):
        for name, problem in SUMS.items():
            with jax.enable_x64(dtype == "float64"):
                counts = from_alike_starts(*problem, dtype)
            cells = (counts[outcome] for outcome in ("exact", "other", "no success", "false"))
            print(table.row(f"{name}, {dtype}", *cells), flush=True)


def bounded():
    titles = "Fits", "`success`", "False `success`", "Most rounding errors above the minimum"
    print(table.header("Parameters", *titles))
    for size, count in [(48, 600), (64, 500), (100, 200)]:
        rng, excesses = np.random.default_rng([0, size]), []
        for _ in range(count):
            case = random_least_squares.draw(rng, size, "float32", share_with_bounds=1)
            result = rpropx.minimize(
                random_least_squares.loss,
                case.x0,
                args=(case.matrix, case.target, case.offset),
                bounds=(case.lower, case.upper),
            )
            if result.success:
                answer = np.asarray(result.params)
                excesses.append(random_least_squares.excess_over_rounding(case, answer))
        false = sum(excess > random_least_squares.CLEARLY_ABOVE for excess in excesses)
        print(table.row(size, count, len(excesses), false, round(max(excesses))), flush=True)


SPECTRA = 300


def spectrum(rng, count):
    """A fair start, the truth and noisy data. One peak is about a fifth as high as the rest."""
    places = 515 + 35 * np.arange(count)
    heights = rng.uniform(2500, 4500, count)
    heights[rng.integers(count)] = rng.uniform(450, 800)
    truth = np.column_stack([heights, places, rng.uniform(2.5, 5, count)]).ravel()
    # The start has equal heights and widths, and each place is off by up to 1.5.
    guesses = places + rng.uniform(-1.5, 1.5, count)
    start = np.column_stack([np.full(count, 1000), guesses, np.full(count, 4)]).ravel()
    t = np.linspace(places[0] - 35, places[-1] + 35, 50 * (count + 1))
    return start, truth, t, lorentzians(truth, t) + 10 * rng.standard_normal(t.shape)


def peaks():
    methods = ("BFGS", "L-BFGS-B")
    print(table.header(f"Misses in {SPECTRA} spectra", "`minimize`", *methods))
    for count in (3, 4, 5):
        rng, misses = np.random.default_rng(count), 0
        for _ in range(SPECTRA):
            start, truth, t, y = spectrum(rng, count)
            problem = lorentzians, t, y
            losses = [rpropx.minimize(squared_error, start, args=problem).value]
            losses += [with_scipy(start, *problem, method) for method in methods]
            misses += np.logical_not(np.array(losses) < 1.01 * with_scipy(truth, *problem))
        print(table.row(f"{count} peaks", *misses), flush=True)


def main():
    parts = {part.__name__: part for part in (alike, bounded, peaks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    names = parser.parse_args().parts
    print(table.machine())
    for name in names:
        print()
        parts[name]()


if __name__ == "__main__":
    main()
