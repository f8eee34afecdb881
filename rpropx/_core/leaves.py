"""From users' pytrees to the real arrays that the rules work on, and back.

A rule sees a flat list of *parts*: one real array for a real leaf, two for a complex leaf, and none
for a leaf that cannot be trained (integer, float0 or empty). States keep the shape of the
parameters' tree, with complex arrays at complex leaves and `None` at the untrainable ones.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

PyTree = Any


def is_none(x: Any) -> bool:
    return x is None


def dtype_of(leaf: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(
        leaf.dtype if hasattr(leaf, "dtype") else type(leaf), allow_extended_dtype=True
    )


def is_trainable(leaf: Any) -> bool:
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and 0 not in leaf.shape


def working_dtype(dtype: Any) -> jnp.dtype:
    """Half precision is too coarse for a state: it adapts in float32."""
    return jnp.dtype("float32") if jnp.dtype(dtype).itemsize < 4 else jnp.dtype(dtype)


def widen(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype))


def cast(settings: PyTree, dtype: Any) -> PyTree:
    """Numbers of any origin in one dtype, so that they promote nothing."""
    return jax.tree.map(lambda x: jnp.asarray(x).astype(dtype), settings)


def trainable_zeros(params: PyTree) -> PyTree:
    """Fresh zeros, sharded like the trainable leaves, and `None` for the other leaves."""

    def zeros(leaf: Any) -> Array | None:
        return jnp.zeros_like(leaf, dtype_of(leaf)) if is_trainable(leaf) else None

    return jax.tree.map(zeros, params)


def by_parts(fn: Callable[[Array], Array], tree: PyTree) -> PyTree:
    """Map a real function over a tree, on real and imaginary parts separately."""
    layout = Layout(tree)
    return layout.join(map(fn, layout.split(tree)))


class Layout:
    """The place of each part in a tree that has `None` at its untrainable leaves."""

    def __init__(self, tree: PyTree):
        self.treedef: Any
        self.leaves, self.treedef = jax.tree.flatten(tree, is_leaf=is_none)

    @property
    def parts(self) -> list[Array]:
        return self.split(self.treedef.unflatten(self.leaves))

    def split(self, tree: PyTree) -> list[Any]:
        """The parts of `tree`. A real number or `None` at a complex leaf serves both its parts."""
        if tree is None:
            return [None] * len(self.parts)
        parts = []
        for model, leaf in zip(self.leaves, self.treedef.flatten_up_to(tree)):
            if model is None:
                continue
            if jnp.iscomplexobj(model):
                parts += [jnp.real(leaf), jnp.imag(leaf)] if jnp.iscomplexobj(leaf) else [leaf] * 2
            else:
                parts.append(jnp.real(leaf) if jnp.iscomplexobj(leaf) else leaf)
        return parts

    def join(self, parts: Iterable[Any], others: PyTree = None) -> PyTree:
        """The inverse of `split`. Untrainable leaves are `None`, or those of `others`."""
        rest = iter(parts)

        def leaf(model: Any, other: Any) -> Array | None:
            if model is None:
                return other
            if jnp.iscomplexobj(model):
                real, imag = next(rest), next(rest)
                return None if real is None else lax.complex(widen(real), widen(imag))
            return next(rest)

        fill = self.leaves if others is None else self.treedef.flatten_up_to(others)
        return self.treedef.unflatten([*map(leaf, self.leaves, fill)])


def spread(name: str, setting: PyTree, params: PyTree) -> PyTree:
    """Repeat a number, array or prefix tree so that it has one entry per leaf of `params`."""

    def entry(value: Any, leaf: Any) -> Any:
        if leaf is None or value is None:
            return None
        shape, target = jnp.shape(value), jnp.shape(leaf)
        if len(shape) > len(target) or any(
            m not in (1, n) for m, n in zip(reversed(shape), reversed(target))
        ):
            raise ValueError(f"an array of shape {shape} meets a parameter of shape {target}")
        return jnp.reshape(value, (1,) * (len(target) - len(shape)) + shape) if shape else value

    def subtree(value: Any, leaves: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: entry(value, leaf), leaves)

    if not jax.tree.leaves(params):  # Optax probes `init` with a placeholder that has no leaves.
        return params
    try:
        return jax.tree.map(subtree, setting, params, is_leaf=is_none)
    except ValueError as error:
        raise ValueError(
            f"`{name}` does not fit the parameters: {error}\nGive a number, an array (not a list) "
            "that broadcasts to each leaf, or a pytree with the parameters' structure."
        ) from None


def zero_update(grad: Any, param: Any) -> Any:
    """An update that leaves an untrainable leaf as it is."""
    if grad is None:
        return None
    if param is not None and not jnp.issubdtype(dtype_of(param), jnp.inexact):
        return jnp.zeros_like(param)
    return jnp.zeros(grad.shape, bool if grad.dtype == jax.dtypes.float0 else grad.dtype)
