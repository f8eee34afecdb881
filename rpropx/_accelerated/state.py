"""The state of `accelerated_rprop`."""

from typing import NamedTuple

import jax
from jax import Array

from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.dense.model import Dense
from rpropx._accelerated.followers import Way
from rpropx._accelerated.judge import Record
from rpropx._accelerated.limited.model import Limited
from rpropx._accelerated.models import Models
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.precision import clip_to_finite
from rpropx._core.sharding import compiler_sharded
from rpropx._core.xla import after

VERSION = 2


class AcceleratedState(NamedTuple):
    """State of `accelerated_rprop`. It also has the properties `step_sizes` and `undid`.

    Attributes:
        origins: The last accepted point, from which each trial starts.
        grads: The gradient there.
        drifts: How much it changes from call to call.
        decays: The share of each parameter that weight decay later in a chain takes off per call.
        plans: Whether the last update held each coordinate or meant to move it.
        record: The loss at `origins`, and the counts by which trials are judged.
        way: How far the last point was from `origins`.
        limited: The limited-memory model, or a placeholder if there is only a dense one.
        dense: The dense model, or a placeholder if there is only a limited-memory one.
        version: The version of this layout.
    """

    origins: PyTree
    grads: PyTree
    drifts: PyTree
    decays: PyTree
    plans: PyTree
    record: Record
    way: Way
    limited: Limited
    dense: Dense
    version: Array

    @property
    def models(self) -> Models:
        return Models(limited=self.limited, dense=self.dense)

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
    blocks = Blocks(origins)
    models = state.models.opened(Layout(state.origins), blocks)
    sizes = blocks.scatter(models.step_sizes(blocks))
    sizes = [clip_to_finite(size, x.dtype).astype(x.dtype) for size, x in zip(sizes, origins)]
    # Reading the origins gives the sizes their sharding.
    return list(map(after, sizes, origins))
