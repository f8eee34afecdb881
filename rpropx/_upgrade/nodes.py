"""One view of a tree, however it was stored: each node has named children.

Orbax turns a NamedTuple into a dict and a tuple into a list, msgpack turns both into dicts with
string keys, and each has its own way to write an empty node. The names survive all of that.
"""

import jax

from rpropx._core.leaves import PyTree, children


def is_leaf(node: PyTree) -> bool:
    return jax.tree_util.all_leaves([node])


def is_array(node: PyTree) -> bool:
    """Whether `node` is a number, an array, or the shape and dtype of one."""
    return is_leaf(node) and (hasattr(node, "dtype") or isinstance(node, int | float | complex))


def contents(node: PyTree) -> dict[str, PyTree]:
    """The children that hold anything, by name. A leaf has none."""
    if is_leaf(node):
        return {}
    return {name: child for name, child in children(node)[0].items() if jax.tree.leaves(child)}


def unboxed(node: PyTree) -> PyTree:
    """The array in a box, or else `node` itself.

    Flax keeps arrays in boxes whose only child is `value`, such as `nnx.Param`. Whether a
    checkpoint has them depends on how it was written, so they count as the array itself.
    """
    inside = contents(node)
    return inside["value"] if list(inside) == ["value"] and is_array(inside["value"]) else node


def as_dicts(node: PyTree) -> PyTree:
    """`node` as nested dicts with string keys, and without boxes or empty nodes."""
    node = unboxed(node)
    if is_leaf(node):
        return node
    return {name: as_dicts(child) for name, child in contents(node).items()}
