"""The limited-memory model as a state holds it.

Optax's `map_params`, and so its recipe for sharding, needs each field of a state to be either one
array or a tree like the parameters. So a stored model has such a tree for each list of blocks, and
all its bases in one vector.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.limited.model import FIRST_REFRESH, Limited
from rpropx._accelerated.limited.preconditioner import Preconditioner, first_bases
from rpropx._accelerated.limited.secant import Memory
from rpropx._core.basis import raveled
from rpropx._core.leaves import Layout, PyTree


def start(
    layout: Layout, sizes: list[Array], *, pairs: int, is_placeholder: bool = False
) -> Limited:
    """A stored model with these first step `sizes`. A placeholder has no bases."""
    blocks = Blocks(sizes)
    dtype = blocks.dtype

    def tree(make: Callable[[Array], Array]) -> PyTree:
        return layout.join(make(size.astype(dtype)) for size in sizes)

    bases: Any = jnp.zeros((), dtype) if is_placeholder else raveled(first_bases(blocks), dtype)[0]
    return Limited(
        units=tree(jnp.copy),
        is_uneven=jnp.zeros((), jnp.int32),
        grad_unit=jnp.ones((), dtype),
        steepest=jnp.zeros((), dtype),
        preconditioner=Preconditioner(
            bases,
            sizes=tree(jnp.ones_like),
            squares=tree(jnp.zeros_like),
            gradient=tree(jnp.zeros_like),
        ),
        log_gain=jnp.zeros((), dtype),
        memory=Memory(
            steps=[tree(jnp.zeros_like) for _ in range(pairs)],
            differences=[tree(jnp.zeros_like) for _ in range(pairs)],
            inverse=jnp.zeros((pairs, pairs), dtype),
            log_weights=jnp.zeros(pairs, dtype),
            slot=jnp.zeros((), jnp.int32),
        ),
        length=jnp.ones((), dtype),
        next_refresh=jnp.full((), FIRST_REFRESH, jnp.int32),
    )


def is_in_use(stored: Limited) -> bool:
    """Whether `stored` is a model, and does not only hold its place."""
    bases: Any = stored.preconditioner.bases
    return bases.ndim > stored.length.ndim


def opened(stored: Limited, layout: Layout, blocks: Blocks) -> Limited:
    """The model in blocks, ready for an update."""
    _, unravel = raveled(first_bases(blocks), blocks.dtype)
    vector: Any = stored.preconditioner.bases
    bases = unravel(vector)
    return _converted(stored, bases, lambda tree: blocks.gather(layout.split(tree)))


def stored(model: Limited, layout: Layout, blocks: Blocks) -> Limited:
    """The inverse of `opened`."""
    bases, _ = raveled(model.preconditioner.bases, blocks.dtype)
    return _converted(model, bases, lambda x: layout.join(blocks.scatter(x)))


def _converted(model: Limited, bases: Any, convert: Callable[[Any], Any]) -> Limited:
    old, memory = model.preconditioner, model.memory
    return model._replace(
        units=convert(model.units),
        preconditioner=Preconditioner(
            bases,
            sizes=convert(old.sizes),
            squares=convert(old.squares),
            gradient=convert(old.gradient),
        ),
        memory=memory._replace(
            steps=list(map(convert, memory.steps)),
            differences=list(map(convert, memory.differences)),
        ),
    )
