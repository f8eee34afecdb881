"""What happens when someone differentiates `minimize`: an error that says what to do instead."""

from collections.abc import Callable
from typing import Any

import jax

from rpropx._core.leaves import PyTree


def refusing_derivatives(compute: Callable[[], PyTree]) -> PyTree:
    """`compute()`, which raises as soon as a derivative reaches anything that it closes over."""
    converted, closed_over = jax.closure_convert(compute)
    return converted(*_refuse_derivatives(closed_over))


@jax.custom_jvp
def _refuse_derivatives(tree: PyTree) -> PyTree:
    return tree


@_refuse_derivatives.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "`rpropx.minimize` cannot be differentiated: steps that follow signs carry no derivative "
        "of the minimizer. Apply `jax.lax.stop_gradient` to its inputs, and get the derivative "
        "from the implicit function theorem, for example with `jax.lax.custom_root`."
    )
