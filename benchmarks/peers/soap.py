"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of Shampoo's factors. Optax does not have it.

The benchmarks count evaluations, so SOAP gets its costliest form: it refreshes the bases at every
step, and it gives vectors a basis too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

# The decay of the mean, of the second moments and of the factors.
DECAY = 0.95
EPSILON = 1e-8


class Leaf(NamedTuple):
    """The state of one array of parameters. `factors` and `bases` have a matrix for each axis."""

    mean: Array
    rotated_square: Array
    factors: list[Array]
    bases: list[Array]


class State(NamedTuple):
    count: Array
    leaves: list[Leaf]


def soap(learning_rate):
    direction = optax.GradientTransformation(_init, _update)
    return optax.chain(direction, optax.scale_by_learning_rate(learning_rate))


def _init(params):
    def empty(x):
        zeros, matrices = jnp.zeros_like(x), [jnp.zeros((n, n), x.dtype) for n in x.shape]
        return Leaf(mean=zeros, rotated_square=zeros, factors=matrices, bases=matrices)

    return State(count=jnp.zeros((), "int32"), leaves=[empty(x) for x in jax.tree.leaves(params)])


def _update(grads, state, params=None):
    grads, tree = jax.tree.flatten(grads)
    results = [
        lax.cond(state.count == 0, _first_step, _later_step, grad, leaf, state.count)
        for grad, leaf in zip(grads, state.leaves)
    ]
    steps, leaves = [step for step, _ in results], [leaf for _, leaf in results]
    return tree.unflatten(steps), State(count=state.count + 1, leaves=leaves)


def _first_step(grad, leaf, count):
    """The first gradient only sets the bases, with the largest eigenvalue first."""
    factors = _factors_with(grad, leaf.factors)
    bases = [jnp.linalg.eigh(factor).eigenvectors[:, ::-1] for factor in factors]
    return jnp.zeros_like(grad), leaf._replace(factors=factors, bases=bases)


def _later_step(grad, leaf, count):
    """Take Adam's step in the bases, and only then let them learn from this gradient.

    In the other order the gradient would be 0 along most directions of a young basis, and the
    step would divide by second moments of almost 0.
    """
    mean = DECAY * leaf.mean + (1 - DECAY) * grad
    square = DECAY * leaf.rotated_square + (1 - DECAY) * _rotate(grad, leaf.bases) ** 2
    full_mean, full_square = optax.tree.bias_correction((mean, square), DECAY, count)
    rotated_step = _rotate(full_mean, leaf.bases) / (jnp.sqrt(full_square) + EPSILON)
    step = _rotate(rotated_step, [basis.T for basis in leaf.bases])
    factors = _factors_with(grad, leaf.factors)
    return step, _refreshed(leaf._replace(mean=mean, rotated_square=square, factors=factors))


def _factors_with(grad, factors):
    unfolded = [jnp.moveaxis(grad, axis, 0).reshape(n, -1) for axis, n in enumerate(grad.shape)]
    return [DECAY * old + (1 - DECAY) * rows @ rows.T for old, rows in zip(factors, unfolded)]


def _refreshed(leaf):
    """One step of subspace iteration. The second moments follow when directions change places."""
    bases, square = [], leaf.rotated_square
    for axis, (factor, basis) in enumerate(zip(leaf.factors, leaf.bases)):
        image = factor @ basis
        order = jnp.argsort((image * basis).sum(0), descending=True)
        square = jnp.take(square, order, axis)
        bases.append(jnp.linalg.qr(image[:, order]).Q)
    return leaf._replace(bases=bases, rotated_square=square)


def _rotate(x, bases):
    for axis, basis in enumerate(bases):
        x = jnp.moveaxis(jnp.tensordot(basis, x, (0, axis)), 0, axis)
    return x
