"""Which leaves of an Equinox or Flax NNX model are its parameters.

Neither library is imported here. If `x0` holds one of their models, the caller has imported it.
"""

import dataclasses
import functools
import sys
from typing import Any

import jax

from rpropx._core.leaves import PyTree, is_trainable


@dataclasses.dataclass(frozen=True)
class Kept:
    """A leaf of a model that is no parameter. As it is no pytree, `jit` does not look inside."""

    value: Any


def marked(tree: PyTree) -> PyTree:
    """`tree`, with each leaf of a model that is no parameter wrapped in `Kept`.

    Equinox trains every floating-point array outside its state. NNX trains each `Param`, once.
    """
    equinox_module, nnx_param = _classes("equinox", "Module"), _classes("flax.nnx", "Param")
    # A dropout rate becomes an array when its model passes through `jit`.
    others = _classes("equinox.nn", "Dropout", "State", "StateIndex")
    others += _classes("flax.nnx", "Variable")
    models = equinox_module + _classes("flax.nnx", "Module") + others
    seen: set[int] = set()

    def mark(node: Any, *, trains_arrays: bool) -> Any:
        if isinstance(node, nnx_param) and id(node) not in seen:
            seen.add(id(node))
            return jax.tree.map(_kept_unless_float_array, node)
        if trains_arrays and not isinstance(node, others):
            return _kept_unless_float_array(node)
        return jax.tree.map(Kept, node)

    def mark_model(node: Any) -> Any:
        if not isinstance(node, models):
            return node
        each = functools.partial(mark, trains_arrays=isinstance(node, equinox_module))
        return jax.tree.map(each, node, is_leaf=lambda inner: isinstance(inner, others))

    return jax.tree.map(mark_model, tree, is_leaf=lambda node: isinstance(node, models))


def ties_of(tree: PyTree) -> tuple[tuple[int, int], ...]:
    """Each place of an NNX variable that is also in an earlier place, with that earlier one."""
    nodes = jax.tree.leaves(tree, is_leaf=_is_variable)
    first: dict[int, int] = {}
    pairs = [(i, first.setdefault(id(x), i)) for i, x in enumerate(nodes) if _is_variable(x)]
    return tuple((place, earlier) for place, earlier in pairs if place != earlier)


def tied(tree: PyTree, ties: tuple[tuple[int, int], ...]) -> PyTree:
    """`tree`, with its variables shared again. Rebuilding a pytree makes a copy for each place."""
    if not ties:
        return tree
    structure: Any
    nodes, structure = jax.tree.flatten(tree, is_leaf=_is_variable)
    for place, earlier in ties:
        nodes[place] = nodes[earlier]
    return structure.unflatten(nodes)


def _is_variable(node: Any) -> bool:
    return isinstance(node, _classes("flax.nnx", "Variable"))


def _kept_unless_float_array(leaf: Any) -> Any:
    return leaf if hasattr(leaf, "dtype") and is_trainable(leaf) else Kept(leaf)


def _classes(module: str, *names: str) -> tuple[type, ...]:
    library = sys.modules.get(module)
    return () if library is None else tuple(getattr(library, name) for name in names)
