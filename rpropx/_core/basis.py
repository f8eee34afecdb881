"""An orthogonal basis for one axis of an array, learned from the covariance of samples.

The samples are gradient differences or noisy gradients. The eigenvectors of either's covariance
follow the curvature, and each refresh takes one step of subspace iteration towards them.
A long axis learns only its leading directions. They replace its first coordinates, and the others
are the axes themselves, turned just enough to stay orthogonal.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from rpropx._core.factorize import inverse, orthonormalized
from rpropx._core.sharding import keep_whole

# The ridge keeps a direction in place while the samples say nothing about it. Were it near the
# rounding error, such directions would depend on the order of sums, and so on devices and batching.
_RIDGE, _LEAST_RIDGE = 3e-3, 1e-5  # relative to the direction's own image, and to the largest


class Basis(NamedTuple):
    """The basis Q of an axis of length n, with r learned directions U. All fields are n × r.

    Attributes:
        vectors: For r = n, Q itself. Otherwise W = E − U, where E is the first r columns of I.
        partners: For r < n, the A for which Q = I − A·Wᵀ. Otherwise `None`.
        sketch: The covariance times U.
    """

    vectors: Array
    partners: Array | None
    sketch: Array

    @classmethod
    def identity(cls, length: int, rank: int, dtype: Any) -> Self:
        shape = length, rank
        if rank == length:
            return cls(jnp.eye(length, dtype=dtype), None, jnp.zeros(shape, dtype))
        return cls(*(jnp.zeros(shape, dtype) for _ in range(3)))

    @property
    def directions(self) -> Array:
        if self.partners is None:
            return self.vectors
        length, rank = self.vectors.shape
        return jnp.eye(length, rank, dtype=self.vectors.dtype) - self.vectors

    def into(self, x: Array, axis: int) -> Array:
        """Qᵀx along `axis`."""
        if self.partners is None:
            return times(self.vectors.T, x, axis)
        return x - times(self.vectors, times(self.partners.T, x, axis), axis)

    def out_of(self, x: Array, axis: int) -> Array:
        """Q·x along `axis`."""
        if self.partners is None:
            return times(self.vectors, x, axis)
        return x - times(self.partners, times(self.vectors.T, x, axis), axis)

    def refreshed(self, differences: Array, weights: Array, axis: int, decay: Any) -> Self:
        """Learn from gradient differences, stacked along their first axis, times `weights`."""
        old = self._probes
        others = [i for i in range(differences.ndim - 1) if i != axis]

        def covariance_times(probe: Array, difference: Array) -> Array:
            return jnp.tensordot(times(probe.T, difference, axis), difference, (others, others)).T

        # With a probe for each difference the products are batched, and need no transposed copy.
        probes = weights[:, None, None] ** 2 * old[None]
        sketch = decay * self.sketch + jax.vmap(covariance_times)(probes, differences).sum(0)
        return self._turned(sketch, old)

    def observing(self, sample: Array, axis: int) -> Self:
        """The same basis, with one more `sample` in its sketch."""
        others = [i for i in range(sample.ndim) if i != axis]
        along = times(self.directions.T, sample, axis)
        return self._replace(sketch=self.sketch + jnp.tensordot(sample, along, (others, others)))

    def turned(self, decay: Any) -> Self:
        """Learn from the samples observed so far, which from now on count `decay` times as much."""
        return self._turned(decay * self.sketch, self._probes)

    @property
    def _probes(self) -> Array:
        """U, or dense waves while U is still E, along which the samples may all be 0."""
        if self.partners is None:
            return self.vectors
        length, rank = self.vectors.shape
        waves = _cosines(length, rank, self.vectors.dtype)
        return jnp.where(jnp.any(self.vectors != 0), self.directions, waves)

    def _turned(self, sketch: Array, old: Array) -> Self:
        """One step of subspace iteration from the directions `old`, whose image is `sketch`."""
        length, rank = old.shape
        strengths = (sketch * old).sum(0)
        image = sketch / (jnp.abs(sketch).max() + 1e-30)
        image += (_RIDGE * jnp.abs(image).max(0, keepdims=True) + _LEAST_RIDGE) * old
        if self.partners is not None:
            # Householder QR picks signs that keep I − Uᵀ·E well conditioned, except for a column
            # that is exactly on its axis.
            image += _LEAST_RIDGE**2 * _cosines(length, rank, old.dtype)
        new = orthonormalized(image[:, jnp.argsort(-strengths)])
        sketch = sketch @ (old.T @ new)
        if self.partners is None:
            return self._replace(vectors=new, partners=None, sketch=sketch)
        vectors = jnp.eye(length, rank, dtype=new.dtype) - new
        partners = vectors @ inverse(vectors[:rank].T)
        return self._replace(vectors=vectors, partners=partners, sketch=sketch)

    def inherit(self, old: Self, x: Array, axis: int) -> Array:
        """Per-direction statistics `x` of `old`, averaged by overlap onto this basis."""
        overlap = (self.directions.T @ old.directions) ** 2
        leading, rest = jnp.split(x, [len(overlap)], axis)
        if self.partners is None:
            return times(overlap, leading, axis)
        mean = rest.mean(axis, keepdims=True)
        return jnp.concatenate([mean + times(overlap, leading - mean, axis), rest], axis)

    def per_coordinate(self, x: Array, axis: int) -> Array:
        """Per-direction statistics `x`, averaged by overlap onto the parameter's own axes."""
        overlap = self.directions**2
        leading = times(overlap, jnp.split(x, [overlap.shape[1]], axis)[0], axis)
        left = jnp.maximum(1 - overlap.sum(1), 0)
        return leading + jnp.expand_dims(left, [i for i in range(x.ndim) if i != axis]) * x


def raveled(bases: Any, dtype: Any) -> tuple[Array, Callable[[Array], Any]]:
    """A pytree of bases as the one vector that a state holds, and the way back from such a vector.

    To `optax.tree.map_params`, a field is either shaped like the parameters or a single array. The
    vector ends in a spare 0, because Orbax refuses empty arrays.
    """
    vector, unravel = ravel_pytree((bases, jnp.zeros((), dtype)))
    return keep_whole(vector), lambda vector: unravel(keep_whole(jnp.asarray(vector)))[0]


def times(matrix: Array, x: Array, axis: int) -> Array:
    """Multiply `x` by `matrix` along `axis`."""
    if axis == x.ndim - 1 and axis > 0:
        return jnp.tensordot(x, matrix, (axis, 1))
    return jnp.moveaxis(jnp.tensordot(matrix, x, (1, axis)), 0, axis)


def along_each_axis(
    method: Callable[[Basis, Array, int], Array], bases: Iterable[tuple[int, Any]], x: Array
) -> Array:
    """`x` after a `method` of each basis, along the axis that it is paired with. `None` is none."""
    for axis, basis in bases:
        x = x if basis is None else method(basis, x, axis)
    return x


def _cosines(length: int, rank: int, dtype: Any) -> Array:
    """The slowest waves of a cosine transform: dense and orthonormal."""
    position = (jnp.arange(length, dtype=dtype) + 0.5) / length
    return (2 / length) ** 0.5 * jnp.cos(
        jnp.pi * jnp.outer(position, jnp.arange(rank, dtype=dtype) + 0.5)
    )
