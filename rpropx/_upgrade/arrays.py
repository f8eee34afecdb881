"""One saved array: check that it fits, and put it where the fresh one is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core.leaves import dtype_of
from rpropx._upgrade import misfit

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def fit_array(saved: Any, like: Any) -> Any:
    """`saved` on the devices of `like`, whose shape and dtype it must have."""
    if _is_key(like) and dtype_of(saved) == np.uint32:  # Some formats store only a key's data.
        saved = jax.random.wrap_key_data(saved, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    if np.shape(saved) != np.shape(like):
        raise misfit.other_shape(np.shape(saved), np.shape(like))
    if not (hasattr(saved, "dtype") and hasattr(like, "dtype")):
        return _fit_number(saved, like)
    if saved.dtype == like.dtype and misfit.needs_x64(saved.dtype):
        return saved  # This is NumPy data beside the state, which JAX would narrow.
    if saved.dtype != dtype_of(like):
        raise misfit.other_dtype(saved.dtype, dtype_of(like))
    return placed(saved, like)


def _fit_number(saved: Any, like: Any) -> Any:
    """One side is a Python number, such as a step count. It has a kind, but no width."""
    dtypes = dtype_of(saved), dtype_of(like)
    if not any(all(jnp.issubdtype(dtype, kind) for dtype in dtypes) for kind in _KINDS):
        raise misfit.other_dtype(*dtypes)
    return placed(np.asarray(saved, dtype_of(like)), like) if hasattr(like, "dtype") else saved


def placed(saved: Any, like: Any) -> jax.Array:
    """`saved` as a JAX array, sharded as `like` is. A `like` without devices leaves it in place."""
    if isinstance(saved, jax.core.Tracer) or isinstance(like, jax.core.Tracer):
        return jnp.asarray(saved)
    if isinstance(like, jax.Array) and not like.committed:
        # Orbax ties each array to a device, and `jit` refuses to mix such arrays with sharded ones.
        is_tied = isinstance(saved, jax.Array) and saved.committed
        return jnp.asarray(on_host(saved) if is_tied else saved)
    sharding = getattr(like, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `jax.eval_shape` names the axes but not their devices, which only `jax.set_mesh` knows.
        mesh = jax.sharding.get_mesh()
        sharding = None if mesh.empty else jax.NamedSharding(mesh, like.sharding.spec)
    return jnp.asarray(saved) if sharding is None else jax.device_put(saved, sharding)


def on_host(leaf: Any) -> Any:
    """`leaf` without its tie to devices, unless other processes hold parts of it."""
    if not isinstance(leaf, jax.Array):
        return leaf
    if _is_key(leaf):
        data = on_host(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return np.asarray(leaf) if leaf.is_fully_addressable or leaf.is_fully_replicated else leaf


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jax.dtypes.prng_key)
