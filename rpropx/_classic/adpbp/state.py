"""What the two AdpBPs keep between updates."""

from typing import NamedTuple

from jax import Array

from rpropx._core.leaves import Layout, PyTree


class AdpBPState(NamedTuple):
    """State of `adpbp90a` and `adpbp90b`.

    Attributes:
        step_sizes: The rate η of each coordinate.
        prev_grads: The last gradient, with 0 where it was not finite or pushed against a bound.
        velocities: The momentum term v.
        origins: The point from which the last step was taken. A rejected step can be so long that
            subtracting it again would lose the parameter to rounding.
        prev_value: The last loss in `adpbp90a`, the last accepted loss in `adpbp90b`.
        lowest_value: The lowest loss so far. Only `adpbp90a` updates it.
        undid_flag: Whether the last update took the step before it back. `undid` is a boolean.
        started_flag: Whether `origins` holds a point yet.
        streak: The contradictions that `adpbp90b` has put down to hills since the loss last fell.
        doubt: The evidence that `value` is not the loss of the gradient.
        unchecked_calls: The calls that no look for held parameters has covered yet.
        version: The number of this layout, for `rpropx.upgrade`.
    """

    step_sizes: PyTree
    prev_grads: PyTree
    velocities: PyTree
    origins: PyTree
    prev_value: Array
    lowest_value: Array
    undid_flag: Array
    started_flag: Array
    streak: Array
    doubt: Array
    unchecked_calls: Array
    version: Array

    @property
    def undid(self) -> Array:
        return self.undid_flag != 0

    @property
    def started(self) -> Array:
        return self.started_flag != 0


class Memory(NamedTuple):
    """One part's share of the state."""

    rate: Array
    prev_grad: Array
    velocity: Array
    origin: Array


def memories_of(layout: Layout, state: AdpBPState) -> list[Memory]:
    return layout.split_fields(
        Memory(
            rate=state.step_sizes,
            prev_grad=state.prev_grads,
            velocity=state.velocities,
            origin=state.origins,
        )
    )


def with_rates(memories: list[Memory], rates: list[Array]) -> list[Memory]:
    return [memory._replace(rate=rate) for memory, rate in zip(memories, rates)]


def with_memories(layout: Layout, state: AdpBPState, memories: list[Memory]) -> AdpBPState:
    return state._replace(
        step_sizes=layout.join(memory.rate for memory in memories),
        prev_grads=layout.join(memory.prev_grad for memory in memories),
        velocities=layout.join(memory.velocity for memory in memories),
        origins=layout.join(memory.origin for memory in memories),
    )
