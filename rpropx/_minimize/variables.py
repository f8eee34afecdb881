"""From `x0` as users write it to the arrays that a run moves, and back.

Integers become floats. Booleans and random keys are set aside. A long list of numbers becomes one
array, because the time to compile grows with the number of leaves. `fun` and the result see none
of this: they get the structure of `x0`.
"""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core.leaves import PyTree, dtype_of, is_none, is_trainable
from rpropx._minimize.static import has_tracers

# More numbers than this are packed. Fewer compile quickly enough as leaves of their own.
_MOST_LOOSE_NUMBERS = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Variables:
    """How the parameters of a run map to the structure of `x0`.

    Attributes:
        structure: That of `x0`, in which each packed group is one leaf.
        groups: For each of those leaves, the structure of its group, or `None` for a plain leaf.
        fixed: For each of those leaves, its value if it is set aside, and otherwise `None`.
    """

    structure: Any = dataclasses.field(metadata={"static": True})
    groups: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    fixed: tuple[Any, ...]

    @property
    def is_packed(self) -> bool:
        return any(group is not None for group in self.groups)

    @property
    def is_plain(self) -> bool:
        """Whether a run holds `x0` just as it is."""
        return not self.is_packed and all(leaf is None for leaf in self.fixed)

    def pack(self, tree: PyTree, *, blank: Any = None) -> PyTree:
        """A tree like `x0`, as a run holds it. In a group, `blank` stands in for `None`."""

        def packed(node: Any, group: Any, fixed: Any) -> Any:
            if group is None:
                return node if fixed is None else None
            entries = group.flatten_up_to(node)
            if all(entry is None for entry in entries):
                return None
            return _stacked([blank if entry is None else entry for entry in entries])

        nodes = self.structure.flatten_up_to(tree)
        return self.structure.unflatten(map(packed, nodes, self.groups, self.fixed))

    def unpack(self, params: PyTree) -> PyTree:
        """The inverse of `pack`."""

        def unpacked(leaf: Any, group: Any, fixed: Any) -> Any:
            if group is None:
                return leaf if fixed is None else fixed
            return group.unflatten(jnp.unstack(leaf))

        leaves = self.structure.flatten_up_to(params)
        return self.structure.unflatten(map(unpacked, leaves, self.groups, self.fixed))

    def unpack_gradient(self, grad: PyTree) -> PyTree:
        """As `unpack`, but a leaf that is set aside has the gradient `None`."""
        return dataclasses.replace(self, fixed=(None,) * len(self.fixed)).unpack(grad)


def as_arrays(x0: PyTree) -> PyTree:
    """`x0` with an array at each leaf, and floats in place of integers."""
    arrays = jax.tree.map_with_path(_as_array, x0)
    if not any(map(is_trainable, jax.tree.leaves(arrays))):
        raise ValueError(
            f"`x0` must hold at least one number to optimize, but got {x0!r}. Pass a number, an "
            "array, or a pytree of them."
        )
    return arrays


def variables_of(x0: PyTree, *, packs: tuple[type, ...]) -> Variables:
    """The variables of `as_arrays(x0)`. Only containers of the types in `packs` are packed."""

    def is_group(node: Any) -> bool:
        if not isinstance(node, packs):
            return False
        leaves = jax.tree.leaves(node, is_leaf=is_none)
        return (
            len(leaves) > _MOST_LOOSE_NUMBERS
            and all(is_trainable(leaf) and leaf.ndim == 0 for leaf in leaves)
            and len({dtype_of(leaf) for leaf in leaves}) == 1
        )

    nodes, structure = jax.tree.flatten(x0, is_leaf=is_group)
    groups = tuple(None if hasattr(node, "dtype") else jax.tree.structure(node) for node in nodes)
    fixed = tuple(
        node if group is None and not jnp.issubdtype(node.dtype, jnp.inexact) else None
        for node, group in zip(nodes, groups)
    )
    return Variables(structure=structure, groups=groups, fixed=fixed)


def _as_array(path: Any, leaf: Any) -> Any:
    if isinstance(leaf, numbers.Real) and not isinstance(leaf, bool | np.generic):
        return np.asarray(float(leaf))
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(float)
    if not any(jnp.issubdtype(array.dtype, k) for k in (jnp.inexact, bool, jax.dtypes.prng_key)):
        raise TypeError(
            f"`x0{jax.tree_util.keystr(path)}` must be a number or an array of numbers, but got "
            f"{leaf!r}. Pass what is not optimized in `args`."
        )
    return array


def _stacked(entries: list[Any]) -> Any:
    """NumPy stacks concrete numbers, for which JAX would compile a program."""
    return jnp.asarray(entries) if has_tracers(entries) else np.asarray(entries)
