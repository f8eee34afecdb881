"""Test functions, likelihoods in raw units, and inverse problems on pixels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates

from problems.common import Problem, floats, held_out, mse, normal_init, photo
from problems.imaging import total_variation


@held_out
def log_sum_exp():
    """A smooth maximum of affine functions, as in a geometric program."""
    rng = np.random.default_rng(0)
    slopes = floats(rng.standard_normal((300, 60)) * np.logspace(0, -1, 60))
    offsets = floats(rng.standard_normal(300))
    return Problem(
        lambda k: jax.random.normal(k, (60,)),
        lambda x: 0.1 * jax.nn.logsumexp((slopes @ x + offsets) / 0.1),
    )


@held_out
def thomson_charges():
    """The energy of 30 equal charges on a sphere."""
    first, second = np.triu_indices(30, 1)

    def loss(x):
        x = x / jnp.linalg.norm(x, axis=1, keepdims=True)
        return (1 / jnp.linalg.norm(x[first] - x[second], axis=1)).sum()

    return Problem(lambda k: jax.random.normal(k, (30, 3)), loss)


@held_out
def weibull_survival():
    """Censored survival times in days, against simulated clinical measurements in their units."""
    rng = np.random.default_rng(0)
    # The columns are age, blood pressure, cholesterol, body mass index, creatinine and treatment.
    x = rng.normal([62, 135, 210, 27, 1.1], [11, 18, 40, 4.5, 0.3], (600, 5))
    x = np.c_[x, rng.random(600) < 0.5]
    scale = np.exp(10.5 + x @ [-0.03, -0.006, -0.001, -0.01, -0.4, 0.35])
    event, censoring = scale * rng.weibull(1.4, 600), rng.uniform(200, 3000, 600)
    x, observed = floats(x), floats(event < censoring)
    log_days = floats(np.log(np.minimum(event, censoring)))

    def init(key):
        weights = 1e-4 * jax.random.normal(key, (6,))
        return {"w": weights, "b": log_days.mean(), "log_shape": jnp.zeros(())}

    def loss(p):
        z = jnp.exp(p["log_shape"]) * (log_days - x @ p["w"] - p["b"])
        return (jnp.exp(z) - observed * (p["log_shape"] + z)).mean()

    return Problem(init, loss)


@held_out
def garch_returns():
    """A GARCH(1, 1) model of simulated daily returns in percent, with bounds."""
    variance, returns = 1.0, []
    for shock in np.random.default_rng(0).standard_normal(750):
        returns.append(0.04 + variance**0.5 * shock)
        variance = 0.03 + (0.09 * shock**2 + 0.88) * variance
    returns = floats(returns)

    def loss(x):
        mean, omega, alpha, beta = x
        squared = (returns - mean) ** 2

        def step(variance, square):
            return omega + alpha * square + beta * variance, variance

        _, variances = lax.scan(step, returns.var(), squared)
        return (jnp.log(variances) + squared / variances).mean() / 2

    return Problem(
        lambda k: floats([0.01, 0.3, 0.05, 0.6]) * jnp.exp(0.1 * jax.random.normal(k, (4,))),
        loss,
        (floats([-1, 1e-4, 0, 0]), floats([1, 10, 1, 1])),
    )


@held_out
def photon_deconvolution():
    """A blurred image from photon counts, whose intensities cannot be negative."""
    image = 200 * jnp.maximum(photo("flower.jpg", 48, 6) - 0.3, 0)
    kernel = np.exp(-((np.arange(48)[:, None] - np.arange(48)) ** 2) / 4.5)
    kernel = floats(kernel / kernel.sum(1, keepdims=True))

    def expected_counts(x):
        return kernel @ x @ kernel.T + 1

    counts = floats(np.random.default_rng(0).poisson(np.asarray(expected_counts(image))))

    def loss(x):
        deviance = jax.scipy.special.kl_div(counts + 1e-6, expected_counts(x))
        return deviance.mean() + 0.01 * total_variation(x)

    return Problem(lambda k: counts.mean() + jax.random.uniform(k, (48, 48)), loss, (0, None))


@held_out
def image_registration():
    """The smooth field of displacements that warps one image onto another."""
    image = photo("flower.jpg", 192).reshape(32, 6, 32, 6).mean((1, 3))
    grid = floats(np.indices(image.shape))

    def warp(shift):
        return map_coordinates(image, list(grid + shift), order=1, mode="nearest")

    fixed = warp(1.2 * jnp.sin(grid[::-1] / 6))

    def loss(p):
        shift = jnp.stack([p["down"], p["right"]])
        roughness = mse(jnp.diff(shift, axis=1)) + mse(jnp.diff(shift, axis=2))
        return mse(warp(shift), fixed) + 0.005 * roughness

    return Problem(normal_init(0.05, down=image.shape, right=image.shape), loss)
