"""What an algorithm has to provide, and what it is given. `optimizer` does all the rest."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.bounds import Bounds, check_bounds_fit
from rpropx._core.box import Box
from rpropx._core.leaves import Layout, PyTree, spread, trainable_zeros
from rpropx._core.precision import cast, widen
from rpropx._core.step_size import longest_step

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
        is_local: Whether each coordinate's move depends on no other coordinate.
    """

    name: str = dataclasses.field(metadata=STATIC)
    needs_value: bool = dataclasses.field(metadata=STATIC)
    learning_rate: PyTree
    bounds: Bounds | None

    needs_params: ClassVar[bool] = True
    uses_value: ClassVar[bool] = False
    is_local: ClassVar[bool] = False

    def first_state(self, params: PyTree) -> Any:
        """The first state, from the user's parameters."""
        zeros = trainable_zeros(params)
        check_bounds_fit(self.bounds, zeros)
        layout = Layout(zeros)
        rates = layout.split(spread("learning_rate", self.learning_rate, zeros))
        if any(rate is None for rate in rates):
            raise ValueError(
                f"`learning_rate` must give every trainable parameter a step size, but got "
                f"{self.learning_rate}. To freeze parameters, use `optax.partition`."
            )
        sizes = [_first_step_size(part, rate) for part, rate in zip(layout.parts, rates)]
        return self.init(layout, sizes)

    def expected(self, state: Any) -> Any:
        """A state with the shapes that `state` needs, for these settings to go on from it."""
        layout = self.layout(state)
        return self.init(layout, layout.parts)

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


@jax.jit
def _first_step_size(zeros: Array, rate: Any) -> Array:
    """`rate` with the shape and sharding of `zeros`, within the limits of any step size."""
    size = widen(zeros)
    size += cast(rate, size.dtype)
    return jnp.clip(size, jnp.finfo(size.dtype).tiny, longest_step(zeros.dtype))
