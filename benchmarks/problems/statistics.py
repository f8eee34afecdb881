"""Likelihoods, robust fits and factorizations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

from problems.common import (
    Problem,
    digits_data,
    floats,
    mse,
    normal_init,
    photo,
    squares,
    standardize,
    tuning,
)


def gp_loss(kernel, y):
    chol = jnp.linalg.cholesky(kernel)
    a = jax.scipy.linalg.solve_triangular(chol, y, lower=True)
    return (a @ a / 2 + jnp.log(jnp.diag(chol)).sum()) / len(y)


def correlated_features(rng, rows, columns):
    mixing = rng.standard_normal((columns, columns)) * np.logspace(0, -2, columns)[:, None]
    return rng.standard_normal((rows, columns)) @ mixing / 3


@tuning
def unscaled_logistic():
    x, y = map(floats, datasets.load_breast_cancer(return_X_y=True))

    def loss(p):
        fit = optax.sigmoid_binary_cross_entropy(x @ p["w"] + p["b"], y).mean()
        return fit + 1e-4 * squares(p["w"])

    return Problem(lambda k: {"w": 1e-4 * jax.random.normal(k, (30,)), "b": jnp.zeros(())}, loss)


@tuning
def gp_hyperparameters():
    x, y = (standardize(a)[:80] for a in datasets.load_diabetes(return_X_y=True))

    def init(key):
        length = 1 + 0.3 * jax.random.normal(key, (10,))
        return {"length": length, "signal": jnp.zeros(()), "noise": jnp.zeros(())}

    def loss(p):
        z = x * jnp.exp(-p["length"])
        kernel = jnp.exp(2 * p["signal"] - ((z[:, None] - z) ** 2).sum(-1) / 2)
        noise = (jnp.exp(2 * p["noise"]) + 1e-4) * jnp.eye(80)
        return gp_loss(kernel + noise, y) + 0.05 * squares(p["length"]) / 80

    return Problem(init, loss)


@tuning
def poisson_glm():
    rng = np.random.default_rng(0)
    x = correlated_features(rng, 1000, 80)
    x, y = floats(x), floats(rng.poisson(np.exp(1 + x @ rng.normal(0, 0.1, 80))))

    def loss(p):
        rate = x @ p["w"] + p["b"]
        return (jnp.exp(rate) - y * rate).mean()

    return Problem(normal_init(0.01, w=(80,), b=()), loss)


@tuning
def gaussian_mixture():
    x = standardize(datasets.load_wine().data)

    def loss(p):
        z = (x[:, None] - p["mean"]) * jnp.exp(-p["log_scale"])
        log_density = jax.nn.log_softmax(p["logit"]) - (z**2 / 2 + p["log_scale"]).sum(-1)
        return -jax.nn.logsumexp(log_density, 1).mean() + 0.01 * squares(p["log_scale"])

    return Problem(normal_init(0.3, mean=(3, 13), log_scale=(3, 13), logit=(3,)), loss)


@tuning
def least_absolute_deviations():
    rng = np.random.default_rng(0)
    x = correlated_features(rng, 400, 30)
    x, y = floats(x), floats(x @ rng.standard_normal(30) + 0.1 * rng.standard_t(2, 400))
    return Problem(normal_init(0.1, w=(30,)), lambda p: jnp.abs(x @ p["w"] - y).mean())


@tuning
def nonnegative_least_squares():
    rng = np.random.default_rng(0)
    x = np.exp(-((np.linspace(0, 1, 200)[:, None] - np.linspace(0, 1, 100)) ** 2) / 0.002)
    y = floats(x @ (rng.random(100) * (rng.random(100) < 0.15)) + rng.normal(0, 0.01, 200))
    x = floats(x)
    return Problem(
        lambda k: 0.1 * jax.random.uniform(k, (100,)), lambda w: mse(x @ w, y), (0, None)
    )


@tuning
def boxed_softmax():
    x, y = digits_data(500)

    def loss(p):
        return optax.softmax_cross_entropy_with_integer_labels(x @ p["w"] + p["b"], y).mean()

    return Problem(normal_init(0.01, w=(64, 10), b=(10,)), loss, (-1, 1))


@tuning
def matrix_completion():
    x = digits_data(200)[0]
    seen = floats(np.random.default_rng(0).random(x.shape) < 0.5)
    return Problem(
        normal_init(0.1, u=(200, 8), v=(8, 64)),
        lambda p: mse(seen * (p["u"] @ p["v"] - x)) + 1e-5 * squares(p),
    )


@tuning
def tensor_factorization():
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((n, 5)) + rng.standard_normal((n, 1)) for n in (20, 25, 30)]
    tensor = floats(np.einsum("ir,jr,kr->ijk", *factors) + rng.normal(0, 0.1, (20, 25, 30)))
    return Problem(
        normal_init(0.3, a=(20, 5), b=(25, 5), c=(30, 5)),
        lambda p: mse(jnp.einsum("ir,jr,kr->ijk", p["a"], p["b"], p["c"]), tensor),
    )


@tuning
def unscaled_softmax():
    x, y = datasets.load_wine(return_X_y=True)
    x = floats(x)

    def loss(p):
        fit = optax.softmax_cross_entropy_with_integer_labels(x @ p["w"] + p["b"], y).mean()
        return fit + 1e-3 * squares(p["w"])

    return Problem(normal_init(1e-4, w=(13, 3), b=(3,)), loss)


@tuning
def latent_gp():
    y = standardize(datasets.load_iris().data)[::3]

    def loss(p):
        kernel = jnp.exp(p["signal"] - ((p["z"][:, None] - p["z"]) ** 2).sum(-1) / 2)
        kernel += (jnp.exp(p["noise"]) + 1e-2) * jnp.eye(len(y))
        return jax.vmap(lambda column: gp_loss(kernel, column))(y.T).sum() + mse(p["z"])

    return Problem(normal_init(0.3, z=(50, 2), signal=(), noise=()), loss)


@tuning
def hinge_svm():
    x, y = digits_data(800)
    sign = floats(2 * (y % 2) - 1)
    return Problem(
        normal_init(0.01, w=(64,), b=()),
        lambda p: jax.nn.relu(1 - sign * (x @ p["w"] + p["b"])).mean() + 1e-4 * squares(p["w"]),
    )


@tuning
def nonnegative_factorization():
    x = photo("flower.jpg", 80, 4)
    signed = normal_init(0.3, u=(80, 10), v=(10, 80))
    return Problem(
        lambda k: jax.tree.map(jnp.abs, signed(k)), lambda p: mse(p["u"] @ p["v"], x), (0, None)
    )


@tuning
def large_embeddings():
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(20, 4020)
    rows, columns = rng.choice(4000, (2, 15000), p=popularity / popularity.sum())
    u, v = rng.standard_normal((2, 4000, 3))
    ratings = floats((u[rows] * v[columns]).sum(1) + rng.normal(0, 0.3, 15000))
    return Problem(
        normal_init(0.1, u=(4000, 13), v=(4000, 13)),
        lambda p: mse((p["u"][rows] * p["v"][columns]).sum(1), ratings) + 3e-5 * squares(p),
    )
