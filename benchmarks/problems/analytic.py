"""Test functions. All but the quadratic are from Moré, Garbow and Hillstrom, ACM TOMS 7, 1981."""

import jax
import jax.numpy as jnp
import numpy as np

from problems.common import Problem, floats, squares, tuning


def near(start):
    """The standard start, perturbed so that the seeds differ."""
    start = floats(start)
    return lambda k: start + 0.05 * (jnp.abs(start) + 0.01) * jax.random.normal(k, start.shape)


@tuning
def rotated_quadratic():
    rotation = floats(np.linalg.qr(np.random.default_rng(0).standard_normal((50, 50)))[0])
    curvature = floats(np.logspace(0, 4, 50))
    return Problem(
        lambda k: jax.random.normal(k, (50,)), lambda x: (curvature * (rotation @ x) ** 2).sum()
    )


@tuning
def rosenbrock():
    return Problem(
        lambda k: jax.random.uniform(k, (10,)),
        lambda x: squares([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]]),
    )


@tuning
def powell_singular():
    def loss(x):
        a, b, c, d = x.reshape(-1, 4).T
        return squares([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])

    return Problem(near([3, -1, 0, 1] * 25), loss)


@tuning
def biggs_exp6():
    t = floats(np.arange(1, 14) / 10)
    y = jnp.exp(-t) - 5 * jnp.exp(-10 * t) + 3 * jnp.exp(-4 * t)

    def loss(x):
        terms = x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4])
        return squares(terms - y)

    return Problem(near([1, 2, 1, 1, 1, 1]), loss)


@tuning
def watson():
    t = floats(np.arange(1, 30) / 29)[:, None]
    j = floats(np.arange(9))

    def loss(x):
        residual = (j * t ** (j - 1)) @ x - (t**j @ x) ** 2 - 1
        return squares([residual, x[0], x[1] - x[0] ** 2 - 1])

    return Problem(near(np.zeros(9)), loss)


@tuning
def discrete_boundary_value():
    h = 1 / 31
    t = floats(np.arange(1, 31) * h)

    def loss(x):
        return squares(-jnp.diff(jnp.pad(x, 1), 2) + h**2 * (x + t + 1) ** 3 / 2)

    return Problem(near(t * (t - 1)), loss)
