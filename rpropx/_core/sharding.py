"""Explicit meshes refuse any operation whose sharding is ambiguous. These say what is meant."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from rpropx._core.leaves import PyTree


def replicated(like: Array) -> Any:
    """An `out_sharding` with a copy on each device, or `None` if `like` needs none."""
    sharding = jax.typeof(like).sharding
    return sharding.update(spec=PartitionSpec()) if any(sharding.spec) else None


def replicate(x: Array) -> Array:
    """`x`, with a whole copy on each device of its explicit mesh."""
    sharding = replicated(x)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def row_shards(x: Array) -> int:
    """Into how many shards the first axis of `x` is divided. An automatic mesh may use any axis."""
    sharding = jax.typeof(x).sharding
    names = [*jax.tree.leaves(tuple(sharding.spec)[:1]), *sharding.mesh.auto_axes]
    return math.prod(sharding.mesh.shape[name] for name in names)


def keep_whole(x: Array) -> Array:
    """`x`, with a whole copy on each device of an automatic mesh.

    The compiler would otherwise split it as it likes, and then the parameters to match.
    """
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.are_all_axes_auto:
        return x
    return jax.lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec()))


def compiler_sharded(fn: Callable[..., PyTree], results_like: PyTree) -> Callable[..., PyTree]:
    """`fn`, with the shardings inside it left to the compiler, as on an automatic mesh.

    That matters even if nothing seems sharded. `vmap` may hide a sharded axis, and JAX cannot batch
    a branch or an index along an explicit one.
    """
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, results_like)

    def on_automatic_mesh(*args: PyTree) -> PyTree:
        mesh = _explicit_mesh((results_like, args))
        if mesh is None:
            return fn(*args)
        # Results that are not sharded may name no mesh.
        on_mesh = jax.tree.map(lambda sharding: sharding.update(mesh=mesh), shardings)
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=on_mesh)(*args)

    return on_automatic_mesh


def on_mesh_of(others: PyTree, tree: PyTree) -> PyTree:
    """`tree`, in which each constant names the explicit mesh of `others`, if those are traced.

    A loop can then carry it under `vmap`, which adds a sharded axis only to an array with a mesh.
    """
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(others))
    mesh = _explicit_mesh(others) if is_traced else None
    if mesh is None:
        return tree
    everywhere = jax.NamedSharding(mesh, PartitionSpec())

    def placed(x: Array) -> Array:
        return jax.sharding.reshard(x, everywhere) if jax.typeof(x).sharding.mesh.empty else x

    return jax.tree.map(placed, tree)


def _explicit_mesh(tree: PyTree) -> Any:
    """The mesh of `jax.set_mesh`, or else that of the arrays. Without explicit axes, `None`."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return mesh if mesh is not None and mesh.explicit_axes else None
