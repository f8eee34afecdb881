"""Explicit meshes refuse any operation whose sharding is ambiguous. These say what is meant."""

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


def keep_whole(x: Array) -> Array:
    """`x`, with a whole copy on each device of an automatic mesh.

    The compiler would otherwise split it as it likes, and then the parameters to match.
    """
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.are_all_axes_auto:
        return x
    return jax.lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec()))


def compiler_sharded(fn: Callable[..., PyTree], results_like: PyTree) -> Callable[..., PyTree]:
    """`fn`, with the shardings inside it left to the compiler, as on an automatic mesh."""
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, results_like)
    meshes = [sharding.mesh for sharding in jax.tree.leaves(shardings) if any(sharding.spec)]
    if not meshes:
        return fn
    # Results that are not sharded may name no mesh, so all take that of a sharded one.
    mesh = meshes[0]
    on_mesh = jax.tree.map(lambda sharding: sharding.update(mesh=mesh), shardings)
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=on_mesh)
