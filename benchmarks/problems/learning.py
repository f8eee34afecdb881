"""Mini-batch problems with held-out data, for benchmarks/held_out.py.

The texts ship with Python, so they differ a little between its versions. The digits (Alpaydin and
Kaynak) and the photographs (by danielbuechele and vultilion, CC BY 2.0) ship with scikit-learn.
"""

import inspect
import pydoc_data.topics
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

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
)


class Scores(NamedTuple):
    training_loss: Array
    held_out_loss: Array
    accuracy: Array  # It is NaN for a regression.


class Task(NamedTuple):
    """`loss(params, rows, key)` is the mean loss on some of the training rows."""

    init: Callable
    loss: Callable
    scores: Callable[..., Scores]
    rows: int
    batch: int
    steps: int


TASKS: dict[str, Entry] = {}
tuning, set_aside = registers(TASKS, held_out=False), registers(TASKS, held_out=True)


def classification_scores(logits, labels, held_out_logits, held_out_labels):
    return Scores(
        training_loss=cross_entropy(logits, labels).mean(),
        held_out_loss=cross_entropy(held_out_logits, held_out_labels).mean(),
        accuracy=(held_out_logits.argmax(-1) == held_out_labels).mean(),
    )


def regression(init, predict, x, y, batch, steps):
    """A fit of a random four fifths of the rows."""
    order = np.random.default_rng(0).permutation(len(x))
    x, y, count = x[order], y[order], len(x) * 4 // 5

    def loss(p, rows, key=None):
        return mse(predict(p, x[rows]), y[rows])

    def scores(p):
        return Scores(loss(p, slice(count)), loss(p, slice(count, None)), jnp.nan)

    return Task(init, loss, scores, count, batch, steps)


def character_model(text, width, blocks, context, batch, steps):
    """A causal pre-norm transformer with two heads. Every tenth page of the text is held out."""
    alphabet, codes = np.unique(list(text), return_inverse=True)
    page = 16 * (context + 1)
    pages = codes[: len(codes) // page * page].reshape(-1, page)
    is_held_out = np.arange(len(pages)) % 10 == 0
    training, held_out = (jnp.asarray(pages[mask].ravel()) for mask in (~is_held_out, is_held_out))
    ends = dict(embed=(len(alphabet), width), position=(context, width), out=(width, len(alphabet)))
    block = dict(qkv=(width, 3 * width), mix=(width, width))
    block |= dict(up=(width, 4 * width), down=(4 * width, width))

    def init(key):
        first, *others = jax.random.split(key, blocks + 1)
        layers = [normal_init(0.5 / width**0.5, **block)(k) for k in others]
        return normal_init(0.1, **ends)(first) | {"blocks": layers}

    def logits_and_labels(p, source, starts):
        tokens = source[starts[:, None] + jnp.arange(context + 1)]
        h = p["embed"][tokens[:, :-1]] + p["position"]
        for layer in p["blocks"]:
            heads = (jax.nn.standardize(h) @ layer["qkv"]).reshape(*h.shape[:2], 6, -1)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
            h += mixed.reshape(h.shape) @ layer["mix"]
            h += jax.nn.relu(jax.nn.standardize(h) @ layer["up"]) @ layer["down"]
        return jax.nn.standardize(h) @ p["out"], tokens[:, 1:]

    def loss(p, rows, key):
        return cross_entropy(*logits_and_labels(p, training, rows)).mean()

    def scores(p):
        def sample(source):
            starts = np.linspace(0, len(source) - context - 1, 256, dtype=int)
            return logits_and_labels(p, source, starts)

        return classification_scores(*sample(training), *sample(held_out))

    return Task(init, loss, scores, len(training) - context, batch, steps)


def convnet(channels, noise, dropout, batch, steps):
    """Two convolutions with BatchNorm, and dropout, on digits that get new noise at each step."""
    images, labels = digits_data()
    order = np.random.default_rng(0).permutation(len(images))
    images, labels, count = images[order].reshape(-1, 8, 8, 1), labels[order], 1200
    noisy_images = images + noise * jax.random.normal(jax.random.key(0), images.shape)
    shapes = dict(first=(3, 3, 1, channels), second=(3, 3, channels, 2 * channels))

    def init(key):
        params = normal_init(0.1, **shapes, out=(32 * channels, 10))(key)
        norms = {name: (jnp.ones(s[-1]), jnp.zeros(s[-1])) for name, s in shapes.items()}
        return params | {"norms": norms, "bias": jnp.zeros(10)}

    def features(p, h):
        """BatchNorm takes its statistics from the first `count` images, the training set."""
        for name in shapes:
            # XLA's own convolution is slow inside a loop on a CPU.
            size, kernel = h.shape[1] - 2, p[name]
            patches = [h[:, i : i + size, j : j + size] for i in range(3) for j in range(3)]
            h = jnp.concatenate(patches, -1) @ kernel.reshape(-1, kernel.shape[-1])
            mean, variance = h[:count].mean((0, 1, 2)), h[:count].var((0, 1, 2))
            scale, shift = p["norms"][name]
            h = jax.nn.relu((h - mean) * lax.rsqrt(variance + 1e-5) * scale + shift)
        return h.reshape(len(h), -1)

    def loss(p, rows, key):
        noise_key, dropout_key = jax.random.split(key)
        h = features(p, images[rows] + noise * jax.random.normal(noise_key, (len(rows), 8, 8, 1)))
        h *= jax.random.bernoulli(dropout_key, 1 - dropout, h.shape) / (1 - dropout)
        return cross_entropy(h @ p["out"] + p["bias"], labels[rows]).mean()

    def scores(p):
        logits = features(p, noisy_images) @ p["out"] + p["bias"]
        return classification_scores(logits[:count], labels[:count], logits[count:], labels[count:])

    return Task(init, loss, scores, count, batch, steps)


def recommender(users, items, rank, ratings, batch, steps):
    """Matrix factorization of synthetic ratings, with Zipf's law for the items' popularity."""
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(5, items + 5)
    user = rng.integers(0, users, ratings)
    item = rng.choice(items, ratings, p=popularity / popularity.sum())
    tastes = rng.standard_normal((users, rank)) / np.arange(1, rank + 1)
    rating = (tastes[user] * rng.standard_normal((items, rank))[item]).sum(1)
    rating += rng.normal(0, 0.5, items)[item] + rng.normal(0, 0.5, ratings)

    def predict(p, pairs):
        user, item = pairs.T
        return (p["users"][user] * p["items"][item]).sum(1) + p["bias"][item]

    init = normal_init(0.1, users=(users, rank), items=(items, rank), bias=(items,))
    return regression(init, predict, jnp.stack([user, item], 1), floats(rating), batch, steps)


def sine_network(name, size, stride, widths, batch, steps):
    """From a pixel's coordinates to its grey level."""
    grid = floats(np.stack(np.meshgrid(*[np.linspace(-10, 10, size)] * 2), -1).reshape(-1, 2))
    image = photo(name, size, stride).reshape(-1, 1)
    init = mlp_init([2, *widths, 1])
    return regression(init, lambda p, x: mlp(p, x, jnp.sin), grid, image, batch, steps)


@tuning
def manual_transformer():
    text = "".join(pydoc_data.topics.topics.values())
    return character_model(" ".join(text.split()), 32, 2, 16, 32, 1000)


@tuning
def small_convnet():
    return convnet(8, 0.3, 0.2, 32, 1500)


@tuning
def small_recommender():
    return recommender(300, 500, 6, 60_000, 64, 10_000)


@tuning
def sine_temple():
    return sine_network("china.jpg", 96, 2, [32, 32], 128, 3000)


@set_aside
def source_transformer():
    text = "".join(inspect.getsource(module) for module in (inspect, np.ma.core))
    return character_model(" ".join(text.split()), 48, 2, 32, 16, 1000)


@set_aside
def wide_convnet():
    return convnet(12, 0.4, 0.3, 32, 2000)


@set_aside
def long_recommender():
    return recommender(400, 800, 4, 100_000, 16, 100_000)


@set_aside
def sine_flower():
    return sine_network("flower.jpg", 128, 2, [48, 48, 48], 128, 4000)
