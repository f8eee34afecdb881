"""The state of `accelerated_rprop`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.blocks import Blocks, unflattened
from rpropx._accelerated.dense.model import WAITING
from rpropx._accelerated.judge import Record
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.precision import clip_to_finite
from rpropx._core.sharding import compiler_sharded
from rpropx._core.xla import after

VERSION = 2


class AcceleratedState(NamedTuple):
    """State of `accelerated_rprop`. It also has the properties `step_sizes` and `undid`.

    Attributes:
        origins: The last accepted point, from which each trial starts.
        grads: The gradient there, in blocks.
        drifts: Likewise, how much it changes from call to call.
        plans: Likewise, whether the last update held each coordinate or meant to move it.
        record: The loss at `origins`, and the counts by which trials are judged.
        limited: The limited-memory model, or `None` if there is only a dense one.
        dense: The dense model, or `None` if there is only a limited-memory one.
        version: The version of this layout.
    """

    origins: PyTree
    grads: Any
    drifts: Any
    plans: Any
    record: Record
    limited: Any
    dense: Any
    version: Array

    @property
    def undid(self) -> Array:
        return self.record.rejections > 0

    @property
    def step_sizes(self) -> PyTree:
        """How far each coordinate is trusted to move."""
        if self.version.ndim:  # states stacked by `vmap` or `scan`
            return jax.vmap(lambda state: state.step_sizes)(self)
        layout = Layout(self.origins)
        origins = layout.parts
        return layout.join(compiler_sharded(_step_sizes, origins)(self, origins) if origins else [])


@jax.jit
@jax.default_matmul_precision("highest")
def _step_sizes(state: AcceleratedState, origins: list[Array]) -> list[Array]:
    if state.dense is None:
        sizes = state.limited.step_sizes
    else:
        sizes = unflattened(state.dense.step_sizes, state.grads)
        if state.limited is not None:
            waiting = state.dense.stage == WAITING
            sizes = [jnp.where(waiting, *both) for both in zip(state.limited.step_sizes, sizes)]
    sizes = Blocks(origins).scatter(sizes)
    sizes = [clip_to_finite(size, x.dtype).astype(x.dtype) for size, x in zip(sizes, origins)]
    # Reading the origins gives the sizes their sharding.
    return list(map(after, sizes, origins))
