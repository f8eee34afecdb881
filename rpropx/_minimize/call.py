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
from rpropx._core.rule import Rule
from rpropx._minimize.frozen import Frozen
from rpropx._minimize.variables import Variables


class Call(NamedTuple):
    """Arrays and floats anywhere inside are traced. All else, functions included, is static."""

    fun: Callable[..., Any]
    args: tuple
    has_aux: bool | None  # With `None`, `fun` may or may not return an auxiliary output.
    variables: Variables
    bounds: Bounds | None = None
    frozen: Frozen | None = None
    # One of rpropx's, outside any wrapper, is given as its rule, so that its settings are traced.
    optimizer: Rule | optax.GradientTransformation | None = None
    validate: Callable[[PyTree], Any] | None = None

    def loss(self, params: PyTree) -> tuple[Array, PyTree]:
        """The checked loss, and the auxiliary output or `None`."""
        out = self._output(params)
        is_pair = isinstance(out, tuple | list) and len(out) == 2
        if self.has_aux and not is_pair:
            raise ValueError(f"With `has_aux=True`, `fun` must return (loss, aux), but got {out}.")
        value, aux = out if is_pair and self.has_aux is not False else (out, None)
        fix = "If it returns (loss, aux), pass `has_aux=True`."
        return _checked_scalar("fun", value, if_several=fix), aux

    def value_and_grad(self, params: PyTree) -> tuple[tuple[Array, PyTree], PyTree]:
        out, grad = jax.value_and_grad(self.loss, has_aux=True)(params)
        return out, grad if self.frozen is None else self.frozen.zeroed(grad)

    def validation_loss(self, params: PyTree) -> Array:
        assert self.validate is not None
        value = self.validate(self.variables.unpack(params))
        return _checked_scalar("validate", value, if_several="Return only the loss.")

    def _output(self, params: PyTree) -> Any:
        x = self.variables.unpack(params)
        try:
            return self.fun(x, *self.args)
        except (TypeError, IndexError, ValueError, AttributeError) as error:
            if hints := " ".join(_hints(error, x, self.args)):
                raise TypeError(f"`fun` raised the error above. {hints}") from error
            raise


def _checked_scalar(name: str, value: Any, *, if_several: str) -> Array:
    if isinstance(value, tuple | list | dict) or value is None:
        raise ValueError(
            f"`{name}` must return a real scalar, but returned a {type(value).__name__}. "
            + if_several
        )
    if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise ValueError(
            f"`{name}` must return a real scalar, but returned {jnp.result_type(value)} of shape "
            f"{jnp.shape(value)}. Sum or average it to one floating-point number."
        )
    return value


def _hints(error: Exception, x: PyTree, args: tuple) -> Iterator[str]:
    """The likely causes of an error in a `fun` that was written for SciPy."""
    text = str(error).lower()
    if isinstance(error, jax.errors.TracerArrayConversionError):
        yield "`fun` is traced by JAX, so it has to use `jax.numpy` in place of NumPy and SciPy."
    if "positional argument" in text:
        yield (
            f"It was called with the parameters and the {len(args)} entries of `args`. That is a "
            "tuple, as in `args=(x, y)`: anything else, even a list, counts as one entry."
        )
    if any(hasattr(leaf, "to_numpy") for leaf in jax.tree.leaves(args)):
        yield "JAX cannot compute with pandas objects: pass each column in `args` as `.to_numpy()`."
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
