"""Dense, convolutional, recurrent and attention networks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from sklearn import datasets

from problems.common import (
    Problem,
    digits_data,
    floats,
    long_run,
    mlp,
    mlp_init,
    mse,
    normal_init,
    photo,
    squares,
    standardize,
    tuning,
)


def classifier(sizes, count, activation):
    x, y = digits_data(count)

    def loss(p):
        decay = squares([layer["w"] for layer in p])
        return cross_entropy(mlp(p, x, activation), y).mean() + 1e-4 * decay

    return Problem(mlp_init(sizes), loss)


@tuning
def digits():
    return classifier([64, 32, 10], 900, jnp.tanh)


@tuning
def wide_relu_digits():
    return classifier([64, 400, 200, 10], 200, jax.nn.relu)


@long_run
@tuning
def diabetes():
    x, y = map(standardize, datasets.load_diabetes(return_X_y=True))
    return Problem(mlp_init([10, 16, 16, 1]), lambda p: mse(mlp(p, x)[:, 0], y))


@long_run
@tuning
def two_spirals():
    i = np.arange(97)
    radius, angle = 6.5 * (104 - i) / 104, i * np.pi / 16
    arm = np.stack([radius * np.sin(angle), radius * np.cos(angle)], 1)
    x, y = floats(np.r_[arm, -arm]), floats(np.repeat([1, 0], 97))
    return Problem(mlp_init([2, 16, 16, 1]), lambda p: mse(jax.nn.sigmoid(mlp(p, x)[:, 0]), y))


@tuning
def relu_fit():
    x = floats(np.random.default_rng(0).uniform(-1, 1, (400, 2)))
    y = jnp.sin(3 * x[:, 0]) * jnp.cos(4 * x[:, 1])
    return Problem(mlp_init([2, 32, 32, 1]), lambda p: mse(mlp(p, x, jax.nn.relu)[:, 0], y))


@tuning
def gelu_autoencoder():
    x = digits_data(300)[0]
    return Problem(mlp_init([64, 32, 6, 32, 64]), lambda p: mse(mlp(p, x, jax.nn.gelu), x))


@tuning
def wide_silu_fit():
    x = floats(np.random.default_rng(0).uniform(-1, 1, (300, 4)))
    y = jnp.sin(3 * x[:, 0] * x[:, 1]) + jnp.cos(2 * x[:, 2]) * x[:, 3]
    return Problem(mlp_init([4, 100, 100, 1]), lambda p: mse(mlp(p, x, jax.nn.silu)[:, 0], y))


@tuning
def elman_rnn():
    rng = np.random.default_rng(0)
    series = floats(
        np.sin(np.arange(21)[:, None] * rng.uniform(0.2, 1, 32) + rng.uniform(0, 6, 32))
    )

    def loss(p):
        def step(h, x):
            h = jnp.tanh(h @ p["hh"] + x[:, None] * p["xh"] + p["b"])
            return h, h @ p["out"]

        return mse(lax.scan(step, jnp.zeros((32, 16)), series[:-1])[1][2:], series[3:])

    return Problem(normal_init(0.2, hh=(16, 16), xh=(16,), b=(16,), out=(16,)), loss)


@tuning
def attention_digits():
    x, y = digits_data(120)
    rows = x.reshape(-1, 8, 8)

    def loss(p):
        h = rows @ p["embed"] + p["position"]
        scores = (h @ p["q"]) @ (h @ p["k"]).swapaxes(1, 2) / 4
        h = h + jax.nn.softmax(scores) @ (h @ p["v"])
        return cross_entropy(jnp.tanh(h).mean(1) @ p["out"], y).mean() + 1e-4 * squares(p)

    square = dict.fromkeys("qkv", (16, 16))
    return Problem(normal_init(0.25, embed=(8, 16), position=(8, 16), out=(16, 10), **square), loss)


@long_run
@tuning
def siren_photo():
    image = photo("flower.jpg", 24, 10).reshape(-1)
    grid = floats(np.stack(np.meshgrid(*[np.linspace(-5, 5, 24)] * 2), -1).reshape(-1, 2))
    return Problem(mlp_init([2, 32, 32, 1]), lambda p: mse(mlp(p, grid, jnp.sin)[:, 0], image))


@tuning
def softplus_convnet():
    x, y = digits_data(150)

    def conv(h, kernel):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(h, kernel, (1, 1), "VALID", dimension_numbers=numbers)

    def loss(p):
        h = jax.nn.softplus(conv(x.reshape(-1, 8, 8, 1), p["first"]) + p["b"])
        h = jax.nn.softplus(conv(h, p["second"]))
        return cross_entropy(h.reshape(len(x), -1) @ p["out"], y).mean() + 1e-4 * squares(p)

    shapes = dict(first=(3, 3, 1, 6), b=(6,), second=(3, 3, 6, 6), out=(96, 10))
    return Problem(normal_init(0.15, **shapes), loss)


@tuning
def gru_adding():
    rng = np.random.default_rng(0)
    numbers, marks = rng.random((12, 64)), rng.random((12, 64)) < 0.25
    x, y = floats(np.stack([numbers, marks], -1)), floats((numbers * marks).sum(0))

    def loss(p):
        def step(h, x):
            reset, keep = jnp.split(jax.nn.sigmoid(jnp.c_[h, x] @ p["gates"] + p["b"]), 2, 1)
            return keep * h + (1 - keep) * jnp.tanh(jnp.c_[reset * h, x] @ p["new"]), None

        return mse(lax.scan(step, jnp.zeros((64, 12)), x)[0] @ p["out"], y)

    return Problem(normal_init(0.25, gates=(14, 24), b=(24,), new=(14, 12), out=(12,)), loss)


@tuning
def wide_elu_autoencoder():
    x = photo("china.jpg", 320).reshape(20, 16, 20, 16).swapaxes(1, 2).reshape(400, 256)[::2]
    return Problem(mlp_init([256, 200, 16, 200, 256]), lambda p: mse(mlp(p, x, jax.nn.elu), x))
