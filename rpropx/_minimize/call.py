"""The arguments of one call of `minimize`, and the checked loss that they define."""

from collections.abc import Callable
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
        try:
            return self.fun(self.variables.unpack(params), *self.args)
        except (TypeError, IndexError, ValueError) as error:
            names = [
                f"`args{jax.tree_util.keystr(path)}`"
                for path, leaf in jax.tree.leaves_with_path(self.args)
                if isinstance(leaf, Array) and leaf.ndim == 0 and _is_whole(leaf)
            ]
            if not names or "trace" not in str(error).lower():
                raise
            raise TypeError(
                "`fun` needs the value of something that is traced. If that is "
                f"{' or '.join(names)}, pass it as a Python number, as in `int(n)`. "
                "NumPy and JAX scalars are traced, so they cannot set a shape, a slice or a branch."
            ) from error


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
