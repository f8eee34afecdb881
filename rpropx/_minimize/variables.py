"""From `x0` as users write it to the arrays that a run moves, and back.

Integers become floats. Booleans, random keys, frozen leaves and whatever in a model is no parameter
are set aside. A long list of numbers becomes one array, because the time to compile grows with the
number of leaves. `fun` and the result see none of this: they get the structure of `x0`.
"""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core.leaves import PyTree, dtype_of, is_none, is_trainable
from rpropx._minimize.hosts import Kept, marked, tied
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
        ties: The variables that a model shares, as `hosts.ties_of` gives them.
    """

    structure: Any = dataclasses.field(metadata={"static": True})
    groups: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    fixed: tuple[Any, ...]
    ties: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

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
            if fixed is not None:
                return fixed.value if isinstance(fixed, Kept) else fixed
            return leaf if group is None else group.unflatten(jnp.unstack(leaf))

        leaves = self.structure.flatten_up_to(params)
        tree = self.structure.unflatten(map(unpacked, leaves, self.groups, self.fixed))
        return tied(tree, self.ties)

    def unpack_trained(self, tree: PyTree) -> PyTree:
        """As `unpack`, but with `None` for each leaf that is set aside."""
        return dataclasses.replace(self, fixed=(None,) * len(self.fixed)).unpack(tree)


def as_arrays(x0: PyTree) -> PyTree:
    """`x0` with floats in place of integers, and with an array or a `Kept` at each leaf."""
    arrays = jax.tree.map_with_path(_as_array, marked(x0))
    if not any(map(is_trainable, jax.tree.leaves(arrays))):
        raise ValueError(
            f"`x0` must hold at least one number to optimize, but got {x0!r}. Pass a number, an "
            "array, or a pytree of them. In an Equinox module only floating-point arrays count, "
            "and in a Flax NNX module only each `nnx.Param`."
        )
    return arrays


def only_arrays(x0: PyTree) -> PyTree:
    """`as_arrays(x0)` with `None` for each `Kept`. Bounds and other settings have to fit this."""
    return jax.tree.map(lambda leaf: None if isinstance(leaf, Kept) else leaf, x0)


def variables_of(
    x0: PyTree, *, ties: tuple[Any, ...], frozen: PyTree, packs: tuple[type, ...]
) -> Variables:
    """The variables of `as_arrays(x0)`.

    Args:
        frozen: `None`, or a tree like `x0` in which `True` sets a leaf aside.
        packs: The types of container that are packed.
    """

    def is_group(node: Any) -> bool:
        if not isinstance(node, packs):
            return False
        leaves = jax.tree.leaves(node, is_leaf=is_none)
        return (
            len(leaves) > _MOST_LOOSE_NUMBERS
            and all(is_trainable(leaf) and leaf.ndim == 0 for leaf in leaves)
            and len({dtype_of(leaf) for leaf in leaves}) == 1
        )

    structure: Any
    nodes, structure = jax.tree.flatten(x0, is_leaf=is_group)
    groups = tuple(jax.tree.structure(node) if is_group(node) else None for node in nodes)
    flags = [None] * len(nodes) if frozen is None else structure.flatten_up_to(frozen)
    fixed = tuple(
        _if_set_aside(node, is_frozen=flag is True) if group is None else None
        for node, group, flag in zip(nodes, groups, flags)
    )
    return Variables(structure=structure, groups=groups, fixed=fixed, ties=ties)


def _if_set_aside(leaf: Any, *, is_frozen: bool) -> Any:
    if isinstance(leaf, Kept):
        # The arrays of a model are traced, so that new statistics or keys compile nothing.
        return leaf.value if hasattr(leaf.value, "dtype") else leaf
    return leaf if is_frozen or not jnp.issubdtype(leaf.dtype, jnp.inexact) else None


def _as_array(path: Any, leaf: Any) -> Any:
    if isinstance(leaf, Kept):
        return leaf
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
