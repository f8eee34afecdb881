"""Filling the containers of a fresh tree with the arrays of a saved one, name by name."""

from collections.abc import Callable

import jax

from rpropx._core.leaves import PyTree, children
from rpropx._upgrade import misfit
from rpropx._upgrade.arrays import fit_array
from rpropx._upgrade.nodes import contents, is_array, is_leaf, unboxed

type Fit = Callable[[PyTree, PyTree], PyTree]


def fit(saved: PyTree, like: PyTree) -> PyTree:
    """A tree like `like` with the arrays of `saved`. Each must have its match on the other side."""
    return fit_node(saved, like, fit)


def fit_node(saved: PyTree, like: PyTree, fit_child: Fit) -> PyTree:
    """One level of `fit`, which leaves the children to `fit_child`."""
    saved = unboxed(saved)
    if is_array(saved) and is_array(unboxed(like)):
        return jax.tree.map(lambda fresh: fit_array(saved, fresh), like)
    if is_leaf(like):
        if is_array(like) or is_array(saved) or contents(saved):
            raise misfit.other_structure(saved, like)
        # This leaf is no array, but an activation function, say. Most formats leave those out.
        return saved if is_leaf(saved) else like

    found, (fresh, treedef) = contents(saved), children(like)
    if is_leaf(saved) or found.keys() - fresh.keys() or (not found and _has_arrays(like)):
        raise misfit.other_structure(saved, like)
    fitted = []
    for name, child in fresh.items():
        with misfit.inside(like, name):
            fitted.append(fit_child(found.get(name), child))
    return treedef.unflatten(fitted)


def _has_arrays(tree: PyTree) -> bool:
    return any(map(is_array, jax.tree.leaves(tree)))
