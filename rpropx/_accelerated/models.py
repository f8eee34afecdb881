"""Which models a problem gets, and which of them takes the next step."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated.blocks import SMALL_PROBLEM, Blocks, flattened, unflattened
from rpropx._accelerated.dense import learning, proposal
from rpropx._accelerated.dense.model import SIGNS, WAITING, Dense
from rpropx._accelerated.dense.signs import SignSteps, are_alike, first_step_sizes
from rpropx._accelerated.handover import written_out
from rpropx._accelerated.limited import model as limited
from rpropx._accelerated.limited import storage
from rpropx._accelerated.limited.model import Limited
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.branches import when, when_in_place, when_on_cpu
from rpropx._core.leaves import Layout

# These sizes decide the shapes in a saved state, so they cannot change without a migration.
_DEFAULT_MEMORY = 5
_DENSE_UP_TO = 2500  # parameters, by default. That takes 50 MB in float64.
_LARGEST_FACTOR = 2**31  # bytes. An update needs up to a few times as much.

# A dense step costs n², so it takes over once the run has cost about as much as a few hundred of
# them: after this many evaluations, and one more for every so many entries of its matrix.
_HANDOVER_LEAST, _ENTRIES_PER_EVALUATION = 75, 8000


class Models(NamedTuple):
    """One model, or both. Then the limited-memory one starts, and hands over to the dense one.

    A state always has both, but one may be a placeholder. Once `opened`, that one is `None`.
    """

    limited: Any
    dense: Any

    @classmethod
    def start(
        cls, layout: Layout, sizes: list[Array], *, memory: int | None, dense: bool | None
    ) -> Self:
        """The stored models for the user's settings, with these first step `sizes`."""
        blocks = Blocks(sizes)
        has_dense = (memory is None and blocks.total <= _DENSE_UP_TO) if dense is None else dense
        is_dense_first = memory is None and (
            blocks.total <= SMALL_PROBLEM if dense is None else dense
        )
        limited = storage.start(
            layout, sizes, pairs=memory or _DEFAULT_MEMORY, is_placeholder=is_dense_first
        )
        if not (has_dense and sizes):
            return cls(limited, Dense.placeholder(blocks.dtype))
        _check_fits(blocks)
        stage = SIGNS if is_dense_first else WAITING
        return cls(limited, Dense.start(flattened(blocks.gather(sizes)), stage))

    def opened(self, layout: Layout, blocks: Blocks) -> Self:
        """The stored models, ready for an update."""
        has_limited = storage.is_in_use(self.limited)
        return self._replace(
            limited=storage.opened(self.limited, layout, blocks) if has_limited else None,
            dense=self.dense if self.dense.is_in_use else None,
        )

    def stored(self, layout: Layout, blocks: Blocks, *, before: Self) -> Self:
        """The inverse of `opened`, which takes any placeholder from the models `before` that."""
        limited = self.limited and storage.stored(self.limited, layout, blocks)
        return self._replace(limited=limited or before.limited, dense=self.dense or before.dense)

    @property
    def least_gain(self) -> Any:
        """The share of the loss that the last step has to gain."""
        return 0 if self.dense is None else self.dense.least_gain

    def step_sizes(self, blocks: Blocks) -> list[Array]:
        """How far each coordinate is trusted to move."""
        if self.dense is None:
            return self.limited.step_sizes
        sizes = unflattened(self.dense.step_sizes, blocks.shapes)
        if self.limited is None:
            return sizes
        return optax.tree.where(self.dense.stage == WAITING, self.limited.step_sizes, sizes)

    def with_own_units(self, origin: Origin, is_first: Array) -> Self:
        """At the first evaluation, take the first sign steps from the start point.

        The limited-memory model keeps the steps that it has. Its parameters are mostly alike, and
        those that start near 0 do so by chance.
        """
        if self.limited is not None:
            return self

        def from_start(_: Any) -> tuple[SignSteps, Array]:
            start = _flat(origin)
            alike = are_alike(start)
            return SignSteps.start(first_step_sizes(start, alike)), alike.astype(jnp.int32)

        signs, alike = when_on_cpu(is_first, from_start, (self.dense.signs, self.dense.alike))
        return self._replace(dense=self.dense._replace(signs=signs, alike=alike))

    def step(self, trial: Trial, origin: Origin, evaluations: Array) -> tuple[list[Array], Models]:
        """Learn from `trial`, and propose the next step. `evaluations` is the number before it."""
        step = optax.tree.zeros_like(origin.params)
        if self.dense is None:
            step, model = _limited_step((step, self.limited), trial, origin, evaluations)
            return step, self._replace(limited=model)
        if self.limited is None:
            step, dense = _dense_step((step, self.dense), trial, origin)
            return step, self._replace(dense=dense)

        waiting = self.dense.stage == WAITING
        step, model = when(
            waiting,
            lambda old: _limited_step(old, trial, origin, evaluations),
            (step, self.limited),
        )
        step, dense = when_in_place(_dense_step, ~waiting, (step, self.dense), trial, origin)
        due = _HANDOVER_LEAST + dense.factor.size // _ENTRIES_PER_EVALUATION
        dense = when_in_place(_taken_over, waiting & (evaluations >= due), dense, model, origin)
        return step, Models(limited=model, dense=dense)


def _limited_step(
    old: tuple[list[Array], Limited], trial: Trial, origin: Origin, evaluations: Array
) -> tuple[list[Array], Limited]:
    _, model = old
    model, curved = limited.learned(model, trial, origin, evaluations)
    return limited.proposed(model, trial, origin, curved)


def _dense_step(
    old: tuple[list[Array], Dense], trial: Trial, origin: Origin
) -> tuple[list[Array], Dense]:
    _, model = old
    flat_trial, flat_origin = _flat(trial), _flat(origin)
    model = learning.learned(model, flat_trial, flat_origin)
    step, model = proposal.proposed(model, flat_trial, flat_origin)
    return unflattened(step, [block.shape for block in origin.params]), model


def _taken_over(_: Dense, model: Limited, origin: Origin) -> Dense:
    return written_out(model, origin.params)


def _check_fits(blocks: Blocks) -> None:
    needed = blocks.total**2 * blocks.dtype.itemsize
    if needed > _LARGEST_FACTOR:
        most = int((_LARGEST_FACTOR / blocks.dtype.itemsize) ** 0.5)
        raise ValueError(
            f"`dense=True` needs a matrix of {needed / 1e9:,.1f} GB for these {blocks.total:,} "
            f"parameters, and takes at most {most:,} in {blocks.dtype}. Leave `dense` out, or pass "
            "`dense=False`."
        )


def _flat[Vectors: (Trial, Origin)](record: Vectors) -> Vectors:
    """`record`, with each list of blocks as one vector."""
    return jax.tree.map(
        lambda field: flattened(field) if isinstance(field, list) else field,
        record,
        is_leaf=lambda field: isinstance(field, list),
    )
