"""Mini-batch problems for benchmarks/minibatch.py.

`loss(params, rows, key)` is the mean loss on the given rows of the data. Labels and targets carry
noise, or the loss a penalty, so every loss stays above 0 and ratios of final losses mean something.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from sklearn import datasets

from problems.common import (
    Entry,
    digits_data,
    floats,
    mlp,
    mlp_init,
    mse,
    normal_init,
    photo,
    registers,
    squares,
    standardize,
)


class Noisy(NamedTuple):
    init: Callable
    loss: Callable
    rows: int
    batch: int
    steps: int


NOISY: dict[str, Entry] = {}
tuning, held_out = registers(NOISY, held_out=False), registers(NOISY, held_out=True)


def digit_classifier(sizes, activation, decay, batch, steps):
    x, y = digits_data()

    def loss(p, rows, key):
        return cross_entropy(mlp(p, x[rows], activation), y[rows]).mean() + decay * squares(p)

    return Noisy(mlp_init(sizes), loss, len(x), batch, steps)


def regression(sizes, activation, x, y, batch, steps, decay=0.0):
    def loss(p, rows, key):
        return mse(mlp(p, x[rows], activation), y[rows]) + decay * squares(p)

    return Noisy(mlp_init(sizes), loss, len(x), batch, steps)


def transformer(tokens, targets, vocabulary, classes, batch, steps):
    """One pre-norm block of width 16 that reads a sequence and names a class."""
    shapes = dict(embed=(vocabulary, 16), position=(tokens.shape[1], 16), out=(16, classes))
    shapes |= dict(qkv=(16, 48), up=(16, 32), down=(32, 16))

    def loss(p, rows, key):
        h = tokens[rows] @ p["embed"] + p["position"]
        q, k, v = jnp.split(jax.nn.standardize(h) @ p["qkv"], 3, -1)
        h += jax.nn.softmax(q @ k.swapaxes(1, 2) / 4) @ v
        h += jax.nn.gelu(jax.nn.standardize(h) @ p["up"]) @ p["down"]
        return cross_entropy(h.mean(1) @ p["out"], targets[rows]).mean() + 3e-4 * squares(p)

    return Noisy(normal_init(0.2, **shapes), loss, len(tokens), batch, steps)


def convnet(images, labels, channels, activation, batch, steps):
    def conv(h, kernel):
        size = h.shape[1] - 2
        patches = [h[:, i : i + size, j : j + size] for i in range(3) for j in range(3)]
        return activation(jnp.concatenate(patches, -1) @ kernel.reshape(-1, channels))

    def loss(p, rows, key):
        h = conv(conv(images[rows], p["first"]), p["second"]).reshape(len(rows), -1)
        return cross_entropy(h @ p["out"] + p["b"], labels[rows]).mean() + 3e-4 * squares(p)

    shapes = dict(first=(3, 3, 1, channels), second=(3, 3, channels, channels))
    shapes |= dict(out=(16 * channels, 10), b=(10,))
    return Noisy(normal_init(0.15, **shapes), loss, len(images), batch, steps)


def variational(log_likelihood, size, rows, batch, steps):
    """The negative evidence bound per row of a mean-field Gaussian, with a unit Gaussian prior."""

    def loss(p, chosen, key):
        scale = jnp.exp(p["log_scale"] - 1)
        samples = p["mean"] + scale * jax.random.normal(key, (len(chosen), size))
        divergence = ((scale**2 + p["mean"] ** 2 - 1) / 2 - jnp.log(scale)).sum()
        return divergence / rows - log_likelihood(samples, chosen).mean()

    return Noisy(normal_init(0.1, mean=(size,), log_scale=(size,)), loss, rows, batch, steps)


@tuning
def digits_relu():
    return digit_classifier([64, 32, 10], jax.nn.relu, 1e-4, 32, 5000)


@tuning
def digits_tiny_batches():
    return digit_classifier([64, 24, 24, 10], jnp.tanh, 1e-4, 8, 10_000)


@tuning
def digits_wide():
    return digit_classifier([64, 128, 128, 10], jax.nn.relu, 3e-5, 64, 2000)


@tuning
def diabetes_regression():
    x, y = map(standardize, datasets.load_diabetes(return_X_y=True))
    return regression([10, 16, 1], jnp.tanh, x, y[:, None], 16, 4000, decay=3e-4)


@tuning
def wavy_regression():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 2))
    y = np.sin(5 * x[:, :1]) * np.cos(4 * x[:, 1:]) + rng.normal(0, 0.05, (4000, 1))
    return regression([2, 32, 32, 1], jnp.tanh, floats(x), floats(y), 64, 6000)


@tuning
def digits_autoencoder():
    x = digits_data()[0]
    return regression([64, 32, 8, 32, 64], jax.nn.gelu, x, x, 32, 3000)


@tuning
def unscaled_logistic():
    x, y = map(floats, datasets.load_breast_cancer(return_X_y=True))

    def loss(p, rows, key):
        fit = optax.sigmoid_binary_cross_entropy(x[rows] @ p["w"] + p["b"], y[rows]).mean()
        return fit + 1e-3 * squares(p["w"])

    return Noisy(normal_init(1e-4, w=(30,), b=()), loss, len(x), 32, 10_000)


@tuning
def rating_embeddings():
    rng = np.random.default_rng(0)
    user, item = jnp.asarray(rng.integers(0, 200, (2, 10_000)))
    u, v = rng.standard_normal((2, 200, 4))
    rating = floats((u[user] * v[item]).sum(1) + rng.normal(0, 0.3, 10_000))

    def loss(p, rows, key):
        return mse((p["u"][user[rows]] * p["v"][item[rows]]).sum(1), rating[rows])

    return Noisy(normal_init(0.1, u=(200, 5), v=(200, 5)), loss, 10_000, 128, 3000)


@tuning
def relu_convnet():
    x, y = digits_data()
    return convnet(x.reshape(-1, 8, 8, 1), y, 6, jax.nn.relu, 16, 3000)


@tuning
def row_transformer():
    x, y = digits_data()
    return transformer(x.reshape(-1, 8, 8), y, 8, 10, 16, 3000)


@tuning
def variational_logistic():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x, y = standardize(x), floats(y)

    def log_likelihood(w, rows):
        return -optax.sigmoid_binary_cross_entropy((x[rows] * w).sum(1), y[rows])

    return variational(log_likelihood, 30, len(x), 32, 2000)


@held_out
def photo_regression():
    grid = floats(np.stack(np.meshgrid(*[np.linspace(-3, 3, 64)] * 2), -1).reshape(-1, 2))
    image = photo("flower.jpg", 64, 4).reshape(-1, 1)
    return regression([2, 48, 48, 1], jax.nn.relu, grid, image, 256, 4000)


@held_out
def unscaled_regression():
    x, y = map(floats, datasets.load_diabetes(return_X_y=True, scaled=False))
    return regression([10, 1], None, x, y[:, None], 8, 20_000)


@held_out
def noisy_label_classifier():
    x, y = datasets.make_classification(
        5000, 20, n_informative=8, n_classes=5, flip_y=0.05, random_state=0
    )
    x, y = floats(x), jnp.asarray(y)

    def loss(p, rows, key):
        return cross_entropy(mlp(p, x[rows], jax.nn.silu), y[rows]).mean() + 1e-4 * squares(p)

    return Noisy(mlp_init([20, 32, 32, 5]), loss, len(x), 128, 8000)


@held_out
def gelu_convnet():
    x, y = digits_data()
    x += floats(np.random.default_rng(0).normal(0, 0.2, x.shape))
    return convnet(x.reshape(-1, 8, 8, 1), y, 8, jax.nn.gelu, 64, 2000)


@held_out
def sequence_transformer():
    tokens = np.random.default_rng(0).integers(0, 10, (4000, 8))
    median = jnp.asarray(np.sort(tokens, 1)[:, 4])
    return transformer(jax.nn.one_hot(tokens, 10), median, 10, 10, 32, 5000)


@held_out
def variational_poisson():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 20)) * np.logspace(-1, -0.3, 20)
    x, y = floats(x), floats(rng.poisson(np.exp(x @ rng.normal(0, 0.7, 20))))

    def log_likelihood(w, rows):
        return jax.scipy.stats.poisson.logpmf(y[rows], jnp.exp((x[rows] * w).sum(1)))

    return variational(log_likelihood, 20, len(x), 16, 6000)
