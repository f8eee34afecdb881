"""The dtype in which a rule computes, and the smallest and largest changes that a dtype holds."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# eps·|x| is between one and two units in the last place of x. Three quarters of it, added to x,
# therefore round to the neighbour of x.
_ONE_ULP_IN_EPS = 0.75
# Adding a step of 8·eps·|x| to x rounds the step by at most a sixteenth of its length.
_RESOLUTION_IN_EPS = 8


def is_half(dtype: Any) -> bool:
    """Whether `dtype` is narrower than float32."""
    return jnp.dtype(dtype).itemsize < jnp.dtype("float32").itemsize


def working_dtype(dtype: Any) -> jnp.dtype:
    """The dtype of a parameter's state. Half precision is too coarse, and adapts in float32."""
    return jnp.dtype("float32") if is_half(dtype) else jnp.dtype(dtype)


def widest_dtype(arrays: Iterable[Any]) -> jnp.dtype:
    """The working dtype of whatever these real `arrays` share."""
    dtypes = [jnp.dtype("float32"), *(x.dtype for x in arrays)]
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def widen(x: Array) -> Array:
    """`x` in its working dtype."""
    return x.astype(working_dtype(x.dtype))


def cast(numbers: Any, dtype: Any) -> Any:
    """A pytree of numbers of any origin in one dtype, so that they promote nothing."""
    return jax.tree.map(lambda x: jnp.asarray(x).astype(dtype), numbers)


def matmul(a: Array, b: Array) -> Array:
    """A matrix product with all the bits of its dtype, which a GPU or a TPU would cut short."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def largest_finite(dtype: Any) -> float:
    """The largest finite number, as a Python float, which promotes nothing."""
    return float(jnp.finfo(dtype).max)


def smallest_normal(dtype: Any) -> float:
    """The smallest positive number that no device flushes to zero, as a Python float."""
    return float(jnp.finfo(dtype).tiny)


def clip(x: Array, lower: Any, upper: Any) -> Array:
    """`jnp.clip` for limits that are not NaN, which takes a CPU one instruction for each side."""
    x = jnp.where(x < lower, lower, x)
    return jnp.where(x > upper, upper, x)


def clip_to_finite(x: Array, dtype: Any) -> Array:
    """`x` within the finite range of `dtype`. It keeps its own dtype."""
    return clip(x, -largest_finite(dtype), largest_finite(dtype))


def rounded(x: Array, dtype: Any) -> Array:
    """`x` rounded to a number that `dtype` can hold. It keeps its own dtype."""
    own, target = jnp.finfo(x.dtype), jnp.finfo(dtype)
    if target.bits >= own.bits:
        return x
    # XLA may drop a cast down and up again, but it never drops `reduce_precision`.
    reduced = lax.reduce_precision(x, exponent_bits=own.nexp, mantissa_bits=target.nmant)
    return reduced.astype(dtype).astype(x.dtype)


def distance_to_neighbour(x: Array, dtype: Any) -> Array:
    """A distance that, after rounding, leads from `x` to the next number of `dtype`."""
    info = jnp.finfo(dtype)
    distance = _ONE_ULP_IN_EPS * float(info.eps) * jnp.abs(widen(x))
    return jnp.maximum(distance, float(info.smallest_subnormal))


def resolution(param: Array) -> Array:
    """The shortest step worth taking: a few units in the last place, or one in half precision."""
    if is_half(param.dtype):
        return distance_to_neighbour(param, param.dtype)
    return _RESOLUTION_IN_EPS * float(jnp.finfo(param.dtype).eps) * jnp.abs(param)
