"""The arguments of one call of `minimize`, and the checked loss that they define."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rpropx._core.bounds import Bounds
from rpropx._core.leaves import PyTree, dtype_of
from rpropx._minimize.variables import Variables


class Call(NamedTuple):
    """Arrays and floats anywhere inside are traced. All else, functions included, is static."""

    fun: Callable[..., Any]
    args: tuple
    has_aux: bool
    bounds: Bounds | None
    optimizer: optax.GradientTransformation
    variables: Variables

    def loss(self, params: PyTree) -> tuple[Array, PyTree]:
        """The checked loss, and the auxiliary output or `None`."""
        out = self._output(params)
        if self.has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise ValueError(f"With `has_aux=True`, `fun` must return (loss, aux), but got {out}.")
        value, aux = out if self.has_aux else (out, None)
        if isinstance(value, tuple | list | dict) or value is None:
            raise ValueError(
                f"`fun` must return a real scalar, but returned a {type(value).__name__}. "
                "If it returns (loss, aux), pass `has_aux=True`."
            )
        if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise ValueError(
                f"`fun` must return a real scalar, but returned {jnp.result_type(value)} of shape "
                f"{jnp.shape(value)}. Sum or average it to one floating-point number."
            )
        return value, aux

    def _output(self, params: PyTree) -> Any:
        x = self.variables.unpack(params)
        try:
            return self.fun(x, *self.args)
        except (TypeError, IndexError, ValueError, AttributeError) as error:
            if hints := " ".join(_hints(error, x, self.args)):
                raise TypeError(f"`fun` raised the error above. {hints}") from error
            raise


def _hints(error: Exception, x: PyTree, args: tuple) -> Iterator[str]:
    """The likely causes of an error in a `fun` that was written for SciPy."""
    text = str(error).lower()
    if isinstance(error, jax.errors.TracerArrayConversionError):
        yield "`fun` is traced by JAX, so it has to use `jax.numpy` in place of NumPy and SciPy."
    if type(x) in (list, tuple) and type(x).__name__ in text:
        yield (
            f"`fun` gets its parameters in the form of `x0`, which is a {type(x).__name__}. To get "
            "an array, pass `jnp.array(x0)`."
        )
    names = [
        f"`args{jax.tree_util.keystr(path)}`"
        for path, leaf in jax.tree.leaves_with_path(args)
        if isinstance(leaf, Array) and leaf.ndim == 0 and _is_whole(leaf)
    ]
    if names and "trace" in text:
        yield (
            f"If `fun` needs the value of {' or '.join(names)}, pass it as a Python number, as in "
            "`int(n)`. NumPy and JAX scalars are traced, so they cannot set a shape, a slice or a "
            "branch."
        )


def check_args(args: Any) -> tuple:
    """`args` as a tuple. As in SciPy, anything else is the only argument."""
    args = args if isinstance(args, tuple) else (args,)
    for path, leaf in jax.tree.leaves_with_path(args):
        is_numpy = isinstance(leaf, np.ndarray | np.generic)
        if is_numpy and leaf.dtype.kind in "iu" and np.any(leaf.astype(dtype_of(leaf)) != leaf):
            raise ValueError(
                f"`args{jax.tree_util.keystr(path)}` holds integers that do not fit in 32 bits, "
                "and JAX would wrap them round. Pass `.astype(float)`, after subtracting any large "
                'offset, or call `jax.config.update("jax_enable_x64", True)`.'
            )
    return args


def _is_whole(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool
