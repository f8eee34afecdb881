"""From users' pytrees to the real arrays that the rules work on, and back.

A rule sees a flat list of *parts*: one real array for a real leaf, two for a complex leaf, and none
for a leaf that cannot be trained (integer, float0 or empty). States keep the shape of the
parameters' tree, with complex arrays at complex leaves and `None` at the untrainable ones.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.precision import widen

type PyTree = Any


def is_none(x: Any) -> bool:
    return x is None


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX gives an array, a shape description or a Python number."""
    dtype = leaf.dtype if hasattr(leaf, "dtype") else type(leaf)
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_trainable(leaf: Any) -> bool:
    """Whether `leaf` holds at least one real or complex floating-point number."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and 0 not in leaf.shape


def trainable_zeros(params: PyTree) -> PyTree:
    """Fresh zeros, sharded like the trainable leaves, and `None` for the other leaves."""

    def zeros(leaf: Any) -> Array | None:
        return jnp.zeros_like(leaf, dtype_of(leaf)) if is_trainable(leaf) else None

    return jax.tree.map(zeros, params)


class Layout:
    """The place of each part in a template: a tree that has `None` at its untrainable leaves."""

    def __init__(self, template: PyTree):
        self.treedef: Any
        self.leaves, self.treedef = jax.tree.flatten(template, is_leaf=is_none)

    @property
    def parts(self) -> list[Array]:
        """The parts of the template itself."""
        return self.split(self.treedef.unflatten(self.leaves))

    def split(self, tree: PyTree) -> list[Any]:
        """The parts of `tree`. A real number or `None` at a complex leaf serves both its parts."""
        if tree is None:
            return [None] * len(self.parts)
        parts = []
        for template, leaf in zip(self.leaves, self.treedef.flatten_up_to(tree)):
            if template is None:
                continue
            if not jnp.iscomplexobj(template):
                parts.append(jnp.real(leaf) if jnp.iscomplexobj(leaf) else leaf)
            elif jnp.iscomplexobj(leaf):
                parts += [jnp.real(leaf), jnp.imag(leaf)]
            else:
                parts += [leaf, leaf]
        return parts

    def split_fields[Record: NamedTuple](self, trees: Record) -> list[Record]:
        """From a named tuple of whole trees to one such tuple of arrays for each part."""
        fields = [self.split(tree) for tree in trees]
        return [trees._make(arrays) for arrays in zip(*fields)]

    def join(self, parts: Iterable[Any], others: PyTree = None) -> PyTree:
        """The inverse of `split`. Untrainable leaves are `None`, or those of `others`."""
        remaining = iter(parts)

        def next_leaf(template: Any, other: Any) -> Array | None:
            if template is None:
                return other
            if not jnp.iscomplexobj(template):
                return next(remaining)
            real, imag = next(remaining), next(remaining)
            return None if real is None else lax.complex(widen(real), widen(imag))

        other_leaves = self.leaves if others is None else self.treedef.flatten_up_to(others)
        return self.treedef.unflatten(list(map(next_leaf, self.leaves, other_leaves)))


def by_parts(fn: Callable[[Array], Array], tree: PyTree) -> PyTree:
    """Map a real function over a tree, on real and imaginary parts separately."""
    layout = Layout(tree)
    return layout.join(fn(part) for part in layout.parts)


def spread(name: str, setting: PyTree, params: PyTree) -> PyTree:
    """Repeat a number, array or prefix tree so that it has one entry per leaf of `params`."""

    def spread_over(value: Any, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: _with_rank_of(leaf, value), subtree)

    if not jax.tree.leaves(params):  # Optax probes `init` with a placeholder that has no leaves.
        return params
    try:
        return jax.tree.map(spread_over, _aligned(setting, params), params, is_leaf=is_none)
    except ValueError:
        got, needed = (jax.tree.map(jnp.shape, tree) for tree in (setting, params))
        raise ValueError(
            f"`{name}` does not fit the parameters: it has the shapes {got}, and they have "
            f"{needed}. Give a number, an array that broadcasts to each leaf, or a pytree with the "
            "parameters' containers and all of their keys. In `bounds`, None leaves one unbounded."
        ) from None


def children(node: PyTree) -> tuple[dict[str, PyTree], Any]:
    """The children of a container by name, and the treedef that joins them again."""
    keyed, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in keyed}, treedef


def _aligned(setting: PyTree, params: PyTree) -> PyTree:
    """`setting`, in the containers of `params` wherever their children have the same names.

    Flax NNX passes an `nnx.State` of `nnx.Param` boxes to `init`, but bare arrays to `update`. A
    setting made from either, or from plain dicts, has to fit both.
    """
    if setting is None or jax.tree_util.all_leaves([setting]):
        return setting
    given, _ = children(setting)
    is_box = list(given) == ["value"] and not isinstance(setting, Mapping)
    if is_box and jax.tree_util.all_leaves(given.values(), is_leaf=is_none):
        return given["value"]
    if params is None or jax.tree_util.all_leaves([params]):
        return setting
    own, treedef = children(params)
    needed = {name for name, child in own.items() if jax.tree.leaves(child)}
    if not needed <= given.keys() <= own.keys():
        return setting
    return treedef.unflatten(_aligned(given.get(name), child) for name, child in own.items())


def _with_rank_of(leaf: Any, value: Any) -> Any:
    """`value` with leading axes of length 1, so that it meets `leaf` without rank promotion."""
    if leaf is None or value is None:
        return None
    shape, target = jnp.shape(value), jnp.shape(leaf)
    missing_axes = len(target) - len(shape)
    padded = (1,) * missing_axes + shape
    if missing_axes < 0 or any(length not in (1, full) for length, full in zip(padded, target)):
        raise ValueError  # `spread` words this, as it does a tree that does not fit.
    return jnp.reshape(value, padded) if shape else value
