"""What happens when someone differentiates `minimize`: an error that says what to do instead."""

from typing import Any

import jax

from rpropx._core.leaves import PyTree


@jax.custom_jvp
def refuse_derivatives(tree: PyTree) -> PyTree:
    """The identity, which raises as soon as a derivative passes through it."""
    return tree


@refuse_derivatives.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "`rpropx.minimize` cannot be differentiated: steps that follow signs carry no derivative "
        "of the minimizer. Apply `jax.lax.stop_gradient` to its inputs, and get the derivative "
        "from the implicit function theorem, for example with `jax.lax.custom_root`."
    )
