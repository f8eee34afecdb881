"""Networks for regression, classification and operator learning."""

import jax
import numpy as np
import optax

from problems.common import (
    Problem,
    digits_data,
    floats,
    held_out,
    long_run,
    mlp,
    mlp_init,
    mse,
    squares,
    standardize,
)


@long_run
@held_out
def borehole_surrogate():
    """A surrogate for the flow of water through a borehole, a function of eight inputs."""
    low = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855]
    high = [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045]
    x = np.random.default_rng(0).uniform(low, high, (600, 8))
    radius, reach, upper_flow, upper_head, lower_flow, lower_head, length, conductivity = x.T
    log_ratio = np.log(reach / radius)
    resistance = log_ratio * (1 / upper_flow + 1 / lower_flow)
    resistance += 2 * length / (radius**2 * conductivity)
    x, y = standardize(x), standardize(2 * np.pi * (upper_head - lower_head) / resistance)
    return Problem(mlp_init([8, 16, 12, 1]), lambda p: mse(mlp(p, x, jax.nn.silu)[:, 0], y))


@long_run
@held_out
def distilled_classifier():
    """A network learns the class probabilities of a mixture with two clusters in each class."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((4, 2, 6))
    x = centres.reshape(8, 6)[rng.integers(8, size=500)] + rng.standard_normal((500, 6))
    density = np.exp(-((x[:, None, None] - centres) ** 2).sum(-1) / 2).sum(-1)
    x, teacher = standardize(x), floats(density / density.sum(1, keepdims=True))
    return Problem(
        mlp_init([6, 16, 16, 4]),
        lambda p: optax.kl_divergence(jax.nn.log_softmax(mlp(p, x)), teacher).mean(),
    )


@long_run
@held_out
def deeponet_antiderivative():
    """A branch and a trunk network learn to integrate a function from 16 of its values."""
    t, waves = np.linspace(0, 1, 16), np.pi * np.arange(1, 6)[:, None]
    weights = np.random.default_rng(0).standard_normal((80, 5)) / np.arange(1, 6)
    functions = floats(weights @ np.cos(waves * t))
    where = np.linspace(0, 1, 40)
    integrals = floats(weights @ (np.sin(waves * where) / waves))
    where = floats(2 * where[:, None] - 1)

    def init(key):
        branch, trunk = jax.random.split(key)
        return {"branch": mlp_init([16, 20, 10])(branch), "trunk": mlp_init([1, 20, 10])(trunk)}

    def loss(p):
        return mse(mlp(p["branch"], functions) @ mlp(p["trunk"], where).T, integrals)

    return Problem(init, loss)


@held_out
def residual_digits():
    """Two residual blocks with layer normalization."""
    x, y = digits_data(128)

    def init(key):
        first, last, *blocks = jax.random.split(key, 4)
        return {
            "embed": mlp_init([64, 64])(first),
            "blocks": [mlp_init([64, 96, 64])(block) for block in blocks],
            "out": mlp_init([64, 10])(last),
        }

    def loss(p):
        h = mlp(p["embed"], x)
        for block in p["blocks"]:
            h += mlp(block, jax.nn.standardize(h), jax.nn.gelu)
        logits = mlp(p["out"], jax.nn.standardize(h))
        fit = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return fit + 1e-4 * squares(p)

    return Problem(init, loss)
