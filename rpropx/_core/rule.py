"""What an algorithm has to provide, and what it is given. `optimizer` does all the rest."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.bounds import Bounds
from rpropx._core.box import Box
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.precision import cast, widen

# Marks a field of a rule that selects code, as opposed to a number that may be traced.
STATIC = {"static": True}


class Part(NamedTuple):
    """One real array of the problem.

    Attributes:
        grad: Its gradient, in the dtype that the user passed.
        param: Its value, or `None` if `update` got no `params`.
        box: Its bounds.
    """

    grad: Array
    param: Any
    box: Box

    def significant_grad(self, threshold: Any) -> Array:
        """The gradient in the working dtype, with 0 where it is smaller than `threshold`."""
        grad = widen(self.grad)
        if threshold is None:
            return grad
        return jnp.where(jnp.abs(grad) < cast(threshold, grad.dtype), 0, grad)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """An algorithm and its settings. As a pytree, it compiles once for all their values.

    Attributes:
        name: The factory that made it, for error messages.
        needs_value: Whether `update` must be given the loss.
        learning_rate: The first step sizes.
        bounds: The checked `bounds`, or `None`.
        needs_params: Whether `update` must be given the parameters even without bounds.
        uses_value: Whether a loss that is not needed is used all the same, if it is given.
    """

    name: str = dataclasses.field(metadata=STATIC)
    needs_value: bool = dataclasses.field(metadata=STATIC)
    learning_rate: PyTree
    bounds: Bounds | None

    needs_params: ClassVar[bool] = True
    uses_value: ClassVar[bool] = False

    def init(self, layout: Layout, sizes: list[Array]) -> Any:
        """The first state, from the first step sizes of each part."""
        raise NotImplementedError

    def layout(self, state: Any) -> Layout:
        """The layout of the parameters, from any field of `state` that is shaped like them."""
        raise NotImplementedError

    def step(
        self, layout: Layout, parts: list[Part], state: Any, value: Any
    ) -> tuple[list[Array], Any]:
        """The move of each part, in its working dtype, and the next state."""
        raise NotImplementedError
