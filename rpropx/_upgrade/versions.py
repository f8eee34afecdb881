"""Reading the version of a saved state, and running the migration from it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core.leaves import PyTree
from rpropx._upgrade import misfit
from rpropx._upgrade.arrays import on_host
from rpropx._upgrade.fields import Fields
from rpropx._upgrade.fit import Fit, fit
from rpropx._upgrade.migrations import MIGRATIONS, current_version
from rpropx._upgrade.nodes import as_dicts, contents, is_array, is_leaf, unboxed

# These fields hold the state of another optimizer, which has a version of its own.
_INNER_STATES = ("opt_state", "inner_state")


def saved_version(saved: PyTree, like: Any) -> int:
    """The version of `saved`, which is known to this release for the class of `like`."""
    fields = contents(saved)
    if not fields.keys() & set(like._fields) - {"version"}:
        raise misfit.other_structure(saved, like)
    numbers = np.unique(unboxed(fields.get("version", 1)))  # A batch has one for each state.
    if numbers.size != 1 or numbers.dtype.kind not in "iu" or numbers.item() < 1:
        raise misfit.Misfit(f"its `version` is {numbers}", "The checkpoint is damaged.")
    version, newest = numbers.item(), current_version(type(like))
    if version > newest:
        if misfit.owner(saved) not in (None, type(like)):
            raise misfit.other_structure(saved, like)
        raise misfit.Misfit(
            f"it has version {version} of {type(like).__name__}, and this release of rpropx knows "
            f"versions up to {newest}",
            "A newer release wrote it. Install that release or a later one.",
        )
    return version


def migrated(saved: PyTree, like: Any, version: int, fit_inner: Fit) -> Any:
    """Today's state from `saved`, which has the earlier `version` of the class of `like`."""
    if misfit.owner(saved) not in (None, type(like)):
        raise misfit.other_structure(saved, like)
    fields = {name: child for name, child in contents(saved).items() if name != "version"}
    for name in set(_INNER_STATES) & set(like._fields):
        with misfit.inside(like, name):
            fields[name] = fit_inner(fields.get(name), getattr(like, name))
    # The migration runs on the default device, and `fit` shards its result.
    old, fresh = jax.tree.map(on_host, (as_dicts(fields), _without_boxes(like)))
    batch_shape = fresh.version.shape
    _check_arrays(old, batch_shape)

    def migrate(old: Fields, fresh: Any) -> Any:
        fresh = fresh._replace(version=jnp.int32(current_version(type(like))))
        try:
            return MIGRATIONS[type(like)][version](old, fresh)
        except KeyError as missing:
            finding = f"it lacks the field {missing} of version {version} of {type(like).__name__}"
            raise misfit.Misfit(finding, misfit.OTHER_OPTIMIZER) from None

    # Only the leaves that the migration reads need values, so `like` may be abstract.
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(fresh)):
        fresh = _with_unread_zeros(migrate, old, fresh, len(batch_shape))
    for _ in batch_shape:
        migrate = jax.vmap(migrate)
    with jax.default_matmul_precision("highest"):
        return fit(jax.jit(migrate)(old, fresh), like)


def _without_boxes(tree: PyTree) -> PyTree:
    return jax.tree.map(unboxed, tree, is_leaf=lambda node: is_leaf(unboxed(node)))


def _check_arrays(old: Fields, batch_shape: tuple[int, ...]) -> None:
    """Find what `jit` would narrow in silence, and what `vmap` would refuse obscurely."""
    for leaf in filter(is_array, jax.tree.leaves(old)):
        if hasattr(leaf, "dtype") and misfit.needs_x64(leaf.dtype):
            raise misfit.saved_with_x64(leaf.dtype)
        if np.shape(leaf)[: len(batch_shape)] != batch_shape:
            finding = f"it has shape {np.shape(leaf)} in a batch of states of shape {batch_shape}"
            raise misfit.Misfit(finding, "Make `like` with the batch axes of the saved states.")


def _with_unread_zeros(
    migrate: Callable[[Fields, Any], Any], old: Fields, fresh: Any, batch_axes: int
) -> Any:
    """`fresh` with zeros for its abstract leaves, provided that `migrate` reads none of them."""

    def one_state(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[batch_axes:], leaf.dtype)

    jaxpr = jax.make_jaxpr(migrate)(*jax.tree.map(one_state, (old, fresh))).jaxpr
    read = {id(var) for var in [*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]}
    treedef: Any
    leaves, treedef = jax.tree.flatten(fresh)
    for i, (leaf, var) in enumerate(zip(leaves, jaxpr.invars[-len(leaves) :])):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            if id(var) in read:
                raise misfit.Misfit(
                    f"it has an earlier layout of {type(fresh).__name__}, whose new fields take "
                    "their first values from `like`, and `like` is abstract",
                    "Pass `optimizer.init(params)` itself, without `jax.eval_shape`.",
                )
            leaves[i] = np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
    return treedef.unflatten(leaves)
