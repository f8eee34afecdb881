"""The registry of problems, and the pieces that several of them use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from sklearn import datasets


class Problem(NamedTuple):
    init: Callable
    loss: Callable
    bounds: Any = None


class Entry(NamedTuple):
    make: Callable[[], Problem]
    held_out: bool


PROBLEMS: dict[str, Entry] = {}
LONG_RUNS: dict[str, Entry] = {}


def registers(registry, *, held_out):
    """A decorator that enters a problem into `registry`, under its function's name."""

    def decorate(make):
        registry[make.__name__] = Entry(make, held_out)
        return make

    return decorate


# The defaults of `accelerated_rprop` were chosen on the first kind. The other was set aside before.
tuning, held_out = registers(PROBLEMS, held_out=False), registers(PROBLEMS, held_out=True)


def long_run(make):
    """A network of up to 1,500 parameters, which long_runs.py takes too. Put this one on top."""
    LONG_RUNS[make.__name__] = PROBLEMS[make.__name__]
    return make


def floats(x):
    """An array of JAX's default precision: float32, or float64 under `jax.enable_x64`."""
    return jnp.asarray(x, float)


def standardize(x):
    return floats((x - x.mean(0)) / (x.std(0) + 1e-9))


def digits_data(count=None):
    x, y = datasets.load_digits(return_X_y=True)
    return floats(x[:count] / 16), jnp.asarray(y[:count])


def photo(name, size, stride=1):
    """A square of one of scikit-learn's sample photographs, in grey levels from 0 to 1."""
    window = slice(60, 60 + size * stride, stride), slice(200, 200 + size * stride, stride)
    return floats(datasets.load_sample_image(name)[window].mean(-1) / 255)


def normal_init(scale, **shapes):
    def init(key):
        keys = jax.random.split(key, len(shapes))
        return {n: scale * jax.random.normal(k, s) for k, (n, s) in zip(keys, shapes.items())}

    return init


def mlp_init(sizes):
    def init(key):
        keys = jax.random.split(key, len(sizes))
        return [
            {"w": jax.random.normal(k, (a, b)) / a**0.5, "b": jnp.zeros(b)}
            for k, a, b in zip(keys, sizes, sizes[1:])
        ]

    return init


def mlp(layers, x, activation=jnp.tanh):
    for layer in layers[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def squares(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))


def mse(a, b=0.0):
    return ((a - b) ** 2).mean()
