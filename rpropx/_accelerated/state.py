"""The state of `accelerated_rprop`."""

from typing import Any, NamedTuple

import jax
from jax import Array

from rpropx._accelerated.basis import Basis
from rpropx._accelerated.blocks import Blocks
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.sharding import compiler_sharded
from rpropx._core.vectors import max_abs
from rpropx._core.xla import after


class AcceleratedState(NamedTuple):
    """State of `accelerated_rprop`. It also has the properties `step_sizes` and `undid`.

    Attributes:
        origins: The last accepted point, from which each trial starts.
        model: The gradient there, the bases, the step sizes in them, and the secant pairs.
        accepted_value: The loss at `origins`.
        length: The largest entry of the last trial step.
        evaluations: The number of finite evaluations so far.
        next_refresh: The number at which the bases are next refreshed.
        rejections: The number of trials rejected since the last accepted one.
    """

    origins: PyTree
    model: Any
    accepted_value: Array
    length: Array
    evaluations: Array
    next_refresh: Array
    rejections: Array

    @property
    def undid(self) -> Array:
        return self.rejections > 0

    @property
    def step_sizes(self) -> PyTree:
        """The step sizes averaged onto the parameters' axes, with the largest equal to `length`."""
        if self.evaluations.ndim:  # states stacked by `vmap` or `scan`
            return jax.vmap(lambda state: state.step_sizes)(self)
        layout = Layout(self.origins)
        origins = layout.split(self.origins)
        return layout.join(compiler_sharded(_step_sizes, origins)(self, origins) if origins else [])


@jax.jit
@jax.default_matmul_precision("highest")
def _step_sizes(state: AcceleratedState, origins: list[Array]) -> list[Array]:
    sizes = [p.per_axis(Basis.per_coordinate, p.sizes) for p in state.model.preconditioners]
    largest = max_abs(sizes)
    sizes = Blocks(origins).scatter([state.length * (x / largest) for x in sizes])
    # Reading the origins gives the sizes their sharding.
    return [after(size.astype(x.dtype), x) for size, x in zip(sizes, origins)]
